import unicodedata

import pytest

from sslbench.data.sources import open_dataset
from sslbench.runtime.errors import UsageError

PLAIN = "path,label,split\nim/1.jpg,café,train\nim/2.jpg,NA,train\nim/é.jpg,café,val\n"


@pytest.fixture
def read(paint, tmp_path):
    folder = paint(tmp_path / "set", "im/1.jpg", "im/2.jpg", "im/é.jpg")

    def read(content, **options):
        (folder / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return open_dataset("set/list.csv", **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", ";").encode("cp1252"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "My photos,,\n\n" + PLAIN + ",,\n",
        PLAIN.replace(",", " , ").replace("\n", ",,\n"),
        PLAIN.replace("path,label,split", '"File Name","Class","SPLIT"').replace("tr", "Tr"),
        PLAIN.replace("/", "\\"),
        unicodedata.normalize("NFD", PLAIN),
        'split,note,label,path\ntrain,"a,\nb",café,im/1.jpg\ntrain,,NA,./im/2.jpg\ntest,,café,im/é.jpg',
    ],
    ids=range(12),
)
def test_a_csv_as_spreadsheets_save_it(read, listing, content):
    dataset = read(content)
    assert listing(dataset, "train") == [("im/1.jpg", "café"), ("im/2.jpg", "NA")]
    assert listing(dataset, "test") == [("im/é.jpg", "café")]


def test_absolute_paths_give_the_same_data(read, tmp_path):
    absolute = read(PLAIN.replace("im/", f"{tmp_path}/set/im/")).splits["train"]
    assert absolute.fingerprint == read(PLAIN).splits["train"].fingerprint


def test_label_and_split_are_optional(read):
    assert read("path\nim/1.jpg\n").splits["train"].labels is None
    splits = read("path,label\nim/1.jpg,a\nim/2.jpg,a\nim/é.jpg,b\n").splits
    assert [split.labels.tolist() for split in splits.values()] == [[0, 1], [0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named path"),
        ("path,label\n", "lists no images"),
        ("path,label,Label\n", "two columns named label"),
        (PLAIN + "im/3.jpg,NA,train", r"line 5: there is no file .*3\.jpg"),
        (PLAIN + "im/1.jpg,NA,val", "line 5: im/1.jpg is also on line 2"),
        (PLAIN + "../set/im//1.jpg,NA,val", "line 5: .* is also on line 2"),
        (PLAIN + ",NA,val", "line 5: the path is empty"),
        (PLAIN.replace("val", "dev"), "line 4: the split is 'dev'"),
        (PLAIN.replace("NA", ""), "line 3: the label is empty"),
        (PLAIN.replace("NA", "a,b"), "line 3: it has more cells"),
        (PLAIN.replace("NA", '"NA'), "close every quote"),
        (PLAIN.replace("café,val", "tea,val"), "no training images of 'tea'"),
        (PLAIN.replace("NA", "N\0A"), "line 3: not text"),
        ("path,label\nim/1.jpg,黒\nim/2.jpg,助".encode("shift_jis"), "line 2: not UTF-8"),
    ],
    ids=range(14),
)
def test_a_fault_is_told_with_its_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_missing_file_can_be_skipped(read):
    assert read(PLAIN + "im/3.jpg,NA,train", skip_corrupt=True).skipped_images == 1


@pytest.mark.parametrize(("one", "other"), [("Café", "café"), ("7", "7.0"), ("a b", "a\xa0b")])
def test_two_spellings_of_a_label_are_pointed_out(read, capsys, one, other):
    assert read(PLAIN.replace("café", other).replace("NA", one)).classes == (one, other)
    assert "are two classes of list" in capsys.readouterr().err
