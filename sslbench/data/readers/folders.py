"""A user's folder: split folders, class folders, or just images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sslbench.data.decoding import Decoding
from sslbench.data.files import FileImages
from sslbench.data.listing import Listing, PathList, normalised
from sslbench.data.splitting import ROLES, Part
from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import logger

_LOOSE = ""


def read_folder(folder: Path, listing: Listing) -> dict[str, Part]:
    if listing.others:
        logger.info(
            f"Files in {folder} that are not images are left out: {len(listing.others):,}, "
            f"such as {listing.others[0]}."
        )
    root, names = folder, listing.images
    groups = _by_first_folder(names)
    while len(groups) == 1 and _LOOSE not in groups:  # As an unpacked archive often is.
        [(wrapper, names)] = groups.items()
        root, groups = root / wrapper, _by_first_folder(names)

    parts: dict[str, Part]
    if _holds_splits(groups):
        parts = _split_folders(root, groups)
    elif _LOOSE in groups:
        if len(groups) > 1:
            logger.warning(
                f"{root} is read without labels, as it has images outside its subfolders, such as "
                f"{groups[_LOOSE][0]}. If the subfolders are classes, move those images away."
            )
        parts = {"train": Part(FileImages(PathList(root, names)))}
    else:
        _warn_of_unnamed_splits(root, groups)
        parts = {"train": class_folders(root, "", names)}
    return parts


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


def _holds_splits(groups: dict[str, list[str]]) -> bool:
    """``train`` beside ``bus`` and ``car`` is a class, unless it has folders of its own."""
    roles = {folder: ROLES.get(folder.lower()) for folder in groups if folder != _LOOSE}
    if roles and all(roles.values()):
        return True
    return any(
        role == "train" and all("/" in name for name in groups[folder])
        for folder, role in roles.items()
    ) or {"train", "val"} <= set(roles.values())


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


def _split_folders(root: Path, groups: dict[str, list[str]]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for folder, names in groups.items():
        role = ROLES.get(folder.lower())
        if role is None:
            logger.info(
                f"Images in {root / folder} that belong to no split are left out: "
                f"{len(names):,}, such as {names[0]}."
            )
        elif role in parts:
            raise UsageError(f"{root} has two {role} folders, one of them {folder}. Merge them.")
        elif any("/" in name for name in names):
            parts[role] = class_folders(root, f"{folder}/", names)
        else:
            parts[role] = Part(FileImages(PathList(root, [f"{folder}/{name}" for name in names])))
    return parts
