"""A pipeline for images that decodes no larger than it must: `pip install 'dataworkers[images]'`.

A damaged image is a `ValueError` that names it, so a loader can skip it and never retries it.
"""

from dataworkers.core.public import claim_public_names
from dataworkers.images.folder import Folder
from dataworkers.images.normalize import Normalize
from dataworkers.images.transforms import CenterCrop, Decode, RandomCrop

__all__ = ["CenterCrop", "Decode", "Folder", "Normalize", "RandomCrop"]

claim_public_names(__name__)
