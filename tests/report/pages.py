"""What a page holds, as the standard library's parser reads it."""

import base64
import io
from html.parser import HTMLParser

from PIL import Image


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pieces, self.marked = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.inside = tag

    def handle_endtag(self, tag):
        self.inside = None

    def handle_data(self, data):
        inside = getattr(self, "inside", None)
        self.pieces += [data] * (inside != "style")
        self.marked += [data] * (inside == "mark")

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    @property
    def pictures(self):
        contents = [base64.b64decode(each["src"].partition(";base64,")[2]) for each in self.all("img")]
        return [Image.open(io.BytesIO(content)).convert("RGB") for content in contents]

    @property
    def lines(self):
        points = [each["points"].split() for each in self.all("polyline")]
        return [[tuple(map(float, point.split(","))) for point in line] for line in points]
