"""A user's folder: split folders, class folders, or just images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sslbench.data.decoding import Decoding
from sslbench.data.files import FileImages
from sslbench.data.listing import PathList, normalised
from sslbench.data.splitting import ROLES, Part
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.log import logger

_LOOSE = ""
# Folders that often lie beside the splits, such as test1, trainannot and unlabeled_images.
_LIKE_A_SPLIT = re.compile(r"(?<![a-z])(train|e?val|test|dev|extra|unlabel)", re.IGNORECASE)


def read_folder(root: Path, names: list[str], every_image: bool) -> dict[str, Part]:
    """With ``every_image``, images that fit no split or class are kept, without labels."""
    groups = _by_first_folder(names)
    while len(groups) == 1 and _LOOSE not in groups:  # As an unpacked archive often is.
        [(wrapper, names)] = groups.items()
        root, groups = root / wrapper, _by_first_folder(names)
    holds_splits = _holds_splits(groups)
    if holds_splits:
        return _split_folders(root, groups, every_image)
    if holds_splits is None:
        ambiguity = (
            f"Cannot tell whether train is a split or a class among the folders of {root} "
            f"({some_of(filter(None, groups), 5)}). Rename it if it is a class, or else move away "
            "the folders that are no splits."
        )
        if not every_image:
            raise UsageError(ambiguity)
        logger.warning(f"{ambiguity} No labels are read.")
    elif _LOOSE not in groups:
        _warn_of_unnamed_splits(root, groups)
        return {"train": class_folders(root, "", names)}
    elif len(groups) > 1:
        logger.warning(
            f"{root} is read without labels, as it has images outside its subfolders, such as "
            f"{groups[_LOOSE][0]}. If the subfolders are classes, move those images away."
        )
    return {"train": Part(FileImages(PathList(root, names)))}


def class_folders(
    root: Path, prefix: str, names: Sequence[str], decoding: Decoding = Decoding.AS_VIEWED
) -> Part:
    """The images ``root/<prefix><name>``, each labelled by the first folder in its name."""
    if (loose := next((name for name in names if "/" not in name), None)) is not None:
        raise UsageError(
            f"{root / prefix / loose} is in no class folder. Move it into one, or remove it."
        )
    images = FileImages(PathList(root, [prefix + name for name in names]), decoding)
    return Part(images, [normalised(name.partition("/")[0]) for name in names])


def _by_first_folder(names: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        first, _, rest = name.partition("/")
        groups[first if rest else _LOOSE].append(rest or first)
    return dict(groups)


def _holds_splits(groups: dict[str, list[str]]) -> bool | None:
    """Whether ``train`` and its like are splits, or classes beside ``bus``. None if unclear."""
    roles = {folder: ROLES[folder.lower()] for folder in groups if folder.lower() in ROLES}
    others = groups.keys() - roles.keys() - {_LOOSE}
    if not others:  # A lone folder among more loose images is only an album.
        return len(roles) > 1 or any(len(groups[f]) >= len(groups.get(_LOOSE, ())) for f in roles)
    if not (train := next((folder for folder in roles if roles[folder] == "train"), None)):
        return False
    inner = {folder: _by_first_folder(groups[folder]).keys() for folder in roles}
    if any(inner[train] & inner[folder] - {_LOOSE} for folder in roles if folder != train):
        return True
    if _LOOSE in inner[train] and "val" not in roles.values():
        return False
    likely_classes = sum(not _LIKE_A_SPLIT.search(folder) for folder in others)
    if likely_classes < len(roles):
        return True
    return False if len(roles) == 1 and likely_classes >= len(inner[train]) else None


def _warn_of_unnamed_splits(root: Path, groups: dict[str, list[str]]) -> None:
    """``seg_train/cat`` and ``seg_test/cat`` would otherwise be scored as two classes, unseen."""
    owners: dict[str, str] = {}
    for folder, names in groups.items():
        for inner in dict.fromkeys(name.rpartition("/")[0].rpartition("/")[2] for name in names):
            if inner and (other := owners.setdefault(inner, folder)) != folder:
                logger.warning(
                    f"{other} and {folder} in {root} are read as classes, though each has a folder "
                    f"{inner}. For splits, use the layout train/CLASS and val/CLASS."
                )
                return
    named = [folder for folder in groups if folder.lower() in ROLES]
    if len(named) > 1 or any(folder in named for folder in owners.values()):
        logger.warning(
            f"The folders in {root} are read as classes, and so is {' and '.join(named)}. "
            "If that is a split, move away the folders that are not."
        )


def _split_folders(root: Path, groups: dict[str, list[str]], every_image: bool) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    strays: list[str] = []
    for folder, names in groups.items():
        prefix, role = folder and f"{folder}/", ROLES.get(folder.lower())
        if role in parts and not every_image:
            raise UsageError(f"{root} has two {role} folders, one of them {folder}. Merge them.")
        key = prefix if role in parts else role
        if key is None:
            strays += [prefix + name for name in names]
        elif not (in_classes := [name for name in names if "/" in name]):
            parts[key] = Part(FileImages(PathList(root, [prefix + name for name in names])))
        else:
            parts[key] = class_folders(root, prefix, in_classes if every_image else names)
            strays += [prefix + name for name in names if "/" not in name]
    if strays and every_image:
        parts["other"] = Part(FileImages(PathList(root, strays)))
    elif strays:
        logger.warning(
            f"{root} is read as split folders. Images in none of them are left out: "
            f"{len(strays):,}, such as {strays[0]}. Rename a class that has a split's name."
        )
    return parts
