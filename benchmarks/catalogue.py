"""Every workload of the comparison by name, and the libraries that can run it."""

import async_workloads
import contestants
import image_workloads
import workloads

WORKLOADS: dict[str, type[workloads.Workload]] = {
    "images": image_workloads.Images,
    "torchvision": image_workloads.UsualImages,
    "photos": image_workloads.Photos,
    "cached": image_workloads.CachedImages,
    "cached-smaller": image_workloads.CachedSmaller,
    "far-storage": workloads.FarStorage,
    "async": async_workloads.AsyncStorage,
    "http": async_workloads.HttpStorage,
    "storage": workloads.SlowStorage,
    "python": workloads.PurePython,
    "jpeg": workloads.Jpeg,
    "large": workloads.Large,
    "arrays": workloads.Gather,
    "tiny": workloads.Tiny,
}


def libraries_for(name: str) -> dict:
    if issubclass(WORKLOADS[name], image_workloads.Images):
        return image_workloads.LIBRARIES
    if issubclass(WORKLOADS[name], async_workloads.AsyncStorage):
        return async_workloads.LIBRARIES
    return contestants.LIBRARIES
