"""Pictures with coloured rectangles, and their boxes as COCO, YOLO and VOC."""

import json

import numpy as np
from PIL import Image

from tests.reading.rows import read_samples
from vlmtune.data.options import ReadOptions

CLASSES = ["cat", "no", "traffic light"]
# A picture's name, size and objects.
SCENES = [
    ("a", (640, 427), [("traffic light", [10, 20, 111, 300]), ("cat", [333, 1, 640, 427])]),
    ("b", (90, 1333), [("no", [0, 0, 7, 1201])]),
    ("c", (64, 64), []),
]


def picture(path, size, box=None, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.new("RGB", size, "blue"), Image.Exif()
    if box:
        image.paste("red", tuple(box))
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path


def red_box(image):
    """Where the pixels themselves put the rectangle."""
    pixels = np.asarray(image).astype(int)
    ys, xs = np.nonzero(pixels[..., 0] > pixels[..., 2])
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def coco(folder, scenes=SCENES):
    images, annotations = [], []
    for number, (name, (width, height), objects) in enumerate(scenes):
        picture(folder / "train2017" / f"{name}.png", (width, height))
        images.append({"id": 7 * number, "file_name": f"{name}.png", "width": width, "height": height})
        annotations += [
            {"image_id": 7 * number, "category_id": 3 * CLASSES.index(label), "bbox": [x, y, x2 - x, y2 - y]}
            for label, (x, y, x2, y2) in objects
        ]
    categories = [{"id": 3 * number, "name": name} for number, name in enumerate(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write(folder / "annotations" / "instances_train2017.json", document)


def yolo(folder, scenes=SCENES, images="images/train", labels="labels/train"):
    for name, (w, h), objects in scenes:
        picture(folder / images / f"{name}.png", (w, h))
        lines = [
            f"{CLASSES.index(label)} {(x + x2) / 2 / w:.6f} {(y + y2) / 2 / h:.6f} "
            f"{(x2 - x) / w:.6f} {(y2 - y) / h:.6f}"
            for label, (x, y, x2, y2) in objects
        ]
        write(folder / labels / f"{name}.txt", "\r\n".join(lines))
    names = "".join(f"  {number}: {name}\n" for number, name in enumerate(CLASSES))
    return write(
        folder / "data.yaml", f"path: /elsewhere\ntrain: ../{images}\nval: images/val\nnames:\n{names}"
    )


def voc(folder, scenes=SCENES):
    for name, (width, height), objects in scenes:
        picture(folder / "JPEGImages" / f"{name}.png", (width, height))
        listed = "".join(
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
            "</object>".format(label, *box)
            for label, box in objects
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        write(folder / "Annotations" / f"{name}.xml", f"<annotation>{size}{listed}</annotation>")
    return folder


def read(path, **options):
    return read_samples([str(path)], ReadOptions(**options))


def found(reading):
    return [(each.row, each.code, each.severity) for each in reading.findings]
