"""The named datasets of image files whose splits and labels are in annotation files."""

import csv
import json
from pathlib import Path

import numpy as np

from sslbench.data.readers.layouts import (
    Contents,
    class_numbers,
    images_in,
    lines,
    listed,
    read_class_folders,
    read_mat,
    reading,
)
from sslbench.runtime.files import read_text

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip

_TRAINVAL_AND_TEST = {"train": "trainval", "test": "test"}


def read_pets(root: Path) -> Contents:
    classes, splits = _numbers(37, first=1), {}
    for split, stem in _TRAINVAL_AND_TEST.items():
        with reading(root / "annotations" / f"{stem}.txt") as file:
            rows = [line.split() for line in lines(file) if not line.startswith("#")]
            labels = class_numbers([row[1] for row in rows], len(classes), first=1)
        for row, label in zip(rows, labels, strict=True):
            classes[label] = row[0].rpartition("_")[0]
        splits[split] = listed(root, [f"images/{row[0]}.jpg" for row in rows], labels)
    return Contents(splits, classes)


def read_flowers102(root: Path) -> Contents:
    classes, splits = _numbers(102, first=1), {}
    with reading(root / "imagelabels.mat") as file:
        labels = class_numbers(read_mat(file.read_bytes())["labels"], len(classes), first=1)
    for split, key in {"train": "trnid", "test": "tstid"}.items():
        with reading(root / "setid.mat") as file:
            rows = class_numbers(read_mat(file.read_bytes())[key], len(labels), first=1)
        splits[split] = listed(root, [f"jpg/image_{row + 1:05d}.jpg" for row in rows], labels[rows])
    return Contents(splits, classes)


def read_aircraft(root: Path) -> Contents:
    classes, splits = lines(root / "data" / "variants.txt"), {}
    for split, stem in _TRAINVAL_AND_TEST.items():
        with reading(root / "data" / f"images_variant_{stem}.txt") as file:
            rows = [line.split(maxsplit=1) for line in lines(file)]
            labels = np.array([classes.index(variant) for _, variant in rows], np.int64)
        splits[split] = listed(root, [f"data/images/{image}.jpg" for image, _ in rows], labels)
    return Contents(splits, classes)


def read_cars(root: Path) -> Contents:
    if not (root / "cars_train").is_dir():
        return read_class_folders(root)
    with reading(root / "devkit" / "cars_meta.mat") as file:
        classes = [str(name) for name in np.atleast_1d(read_mat(file.read_bytes())["class_names"])]
    splits = {}
    for split, name in {
        "train": "devkit/cars_train_annos.mat",
        "test": "cars_test_annos_withlabels.mat",
    }.items():
        with reading(root / name) as file:
            rows = np.atleast_1d(read_mat(file.read_bytes())["annotations"])
            labels = class_numbers(rows["class"], len(classes), first=1)
            folder = f"cars_{split}"
            if (root / folder / folder).is_dir():  # Kaggle's copy.
                folder = f"{folder}/{folder}"
            splits[split] = listed(root, [f"{folder}/{image}" for image in rows["fname"]], labels)
    return Contents(splits, classes)


def read_food101(root: Path) -> Contents:
    classes: list[str] = []
    splits = {}
    for split in ("train", "test"):
        with reading(root / "meta" / f"{split}.json") as file:
            members = json.loads(read_text(file))
            classes = classes or sorted(members)
            names = [f"images/{image}.jpg" for images in members.values() for image in images]
            sizes = [len(images) for images in members.values()]
            labels = np.repeat([classes.index(dish) for dish in members], sizes)
        splits[split] = listed(root, names, labels)
    return Contents(splits, classes)


def read_gtsrb(root: Path) -> Contents:
    classes = _numbers(43)
    with reading(root / "GTSRB" / "Training") as folder:
        names = images_in(folder)
        labels = class_numbers([name.partition("/")[0] for name in names], len(classes))
    train = listed(root, [f"GTSRB/Training/{name}" for name in names], labels)
    with reading(root / "GT-final_test.csv") as file:
        rows = list(csv.DictReader(lines(file), delimiter=";", skipinitialspace=True))
        names = [f"GTSRB/Final_Test/Images/{row['Filename']}" for row in rows]
        labels = class_numbers([row["ClassId"] for row in rows], len(classes))
    return Contents({"train": train, "test": listed(root, names, labels)}, classes)


def read_voc07(root: Path) -> Contents:
    splits = {}
    for split, stem in _TRAINVAL_AND_TEST.items():
        images: list[str] = []
        columns = []
        for name in VOC_CLASSES:
            with reading(root / "ImageSets" / "Main" / f"{name}_{stem}.txt") as file:
                marks = {image: int(mark) for image, mark in map(str.split, lines(file))}
                if not set(marks.values()) <= {-1, 0, 1}:
                    raise ValueError("it has labels other than 1, -1 and 0")
                images = images or list(marks)
                columns.append([marks[image] for image in images])
        labels = np.array(columns, np.int64).T
        splits[split] = listed(root, [f"JPEGImages/{image}.jpg" for image in images], labels)
    return Contents(splits, VOC_CLASSES)


def read_inat2018(root: Path) -> Contents:
    classes, splits = _numbers(8142), {}
    for split, stem in {"train": "train", "test": "val"}.items():
        with reading(root / f"{stem}2018.json") as file:
            coco = json.loads(read_text(file))
            category = {row["image_id"]: row["category_id"] for row in coco["annotations"]}
            names = [image["file_name"] for image in coco["images"]]
            labels = class_numbers([category[row["id"]] for row in coco["images"]], len(classes))
        splits[split] = listed(root, names, labels)
    return Contents(splits, classes)


def _numbers(count: int, first: int = 0) -> list[str]:
    """Names for classes that their dataset only numbers."""
    return [str(first + number) for number in range(count)]
