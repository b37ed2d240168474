"""TubeDETR, for finding when and where a sentence happens in a video."""

from vlmtune.architectures.registry import Architecture
from vlmtune.architectures.tubedetr.config import TubeDetrConfig
from vlmtune.architectures.tubedetr.model import TubeDetrModel
from vlmtune.architectures.tubedetr.processor import TubeDetrProcessor

ARCHITECTURE = Architecture(TubeDetrConfig, TubeDetrModel, TubeDetrProcessor)
