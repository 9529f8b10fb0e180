import bz2
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

import ebmjax as ebm
from tests.tables import build_table

X = np.random.default_rng(0).integers(0, 2, (30, 3))
FRAME = pd.DataFrame(X, columns=["café", "b", "c"])
TEXT = FRAME.to_csv(index=False)
BODY = TEXT.partition("\n")[2]


def table(content, reading=None, **options):
    content = content.encode() if isinstance(content, str) else content
    return build_table(ebm.read_table(io.BytesIO(content), **(reading or {})), **options)


def workbook(**pages):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in pages.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(file)
    return file.getvalue()


CELLS = [list(FRAME), *X.tolist()]
FORMS = {
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", "   "),
    "padded": TEXT.replace(",", " , "),
    "decimal commas": FRAME.astype(float).to_csv(index=False, sep=";", decimal=","),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "mark": TEXT.encode("utf-8-sig"),
    "latin-1": TEXT.encode("latin-1"),
    "utf-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode(), 1),
    "title": "A survey\n\n" + TEXT,
    "title with a comma": "Survey, wave 2\nexported today\n" + TEXT,
    "padded title": "A survey,,\n,,\n" + TEXT,
    "comments": "# one, two, three, four\n# more\n" + TEXT,
    "footnote": TEXT + ",,\nSource: our survey,,\n",
    "footnote with a comma": TEXT + "Note: 1 = yes, 0 = no\n",
    "numpy header with spaces": "# " + TEXT.replace(",", " "),
    "blank lines": TEXT.replace("\n", "\n\n"),
    "separator hint": "sep=;\n" + TEXT.replace(",", ";"),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators in rows": "café,b,c\n" + BODY.replace("\n", ",\n"),
    "pandas index": FRAME.to_csv(),
    "R row names": FRAME.to_csv(index_label=False),
    "numpy header": "# " + TEXT,
    "xlsx": workbook(data=CELLS),
    "xlsx with a cover and a margin": workbook(
        cover=[["Read me"]], data=[[None, "Title"], [], *([None, *r] for r in CELLS)]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_table_however_it_was_saved(form):
    found = table(FORMS[form])
    np.testing.assert_array_equal(found.x, X)
    assert list(found.coding) == list(FRAME)


@pytest.mark.parametrize(
    "content", [BODY, "Title\n" + BODY, BODY.replace("0", "no").replace("1", "yes"), FRAME.to_csv(header=False)]
)
def test_no_header_loses_no_row(content):
    found = table(content)
    np.testing.assert_array_equal(found.x, X)
    assert any("looks like data" in note for note in found.notes)


@pytest.mark.parametrize("header", ["0,1,2", "1,2,3", "2019,2020,2021", "x,y,n"])
def test_headers_that_resemble_data(header):
    found = table(f"{header}\n" + (BODY.replace("0", "n").replace("1", "y") if "x" in header else BODY))
    np.testing.assert_array_equal(found.x, X)
    assert list(found.coding) == header.split(",")


def test_an_unclear_header_is_named_and_can_be_settled():
    content = pd.DataFrame(X[:, :2]).to_csv(index=False)
    with pytest.raises(ebm.InputError, match="header=True or header=False"):
        table(content)
    assert (table(content, {"header": True}).n, table(content, {"header": False}).n) == (30, 31)


def test_npy(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.testing.assert_array_equal(build_table(ebm.read_table(tmp_path / "x.npy")).x, X)


def test_a_stray_level_is_placed_by_its_line_in_the_file():
    with pytest.raises(ebm.InputError, match=r"'b'.*level 9 in 2 rows, first at line 34.*na=9.*model='potts'"):
        table("Title\n\n" + TEXT + "0,9,1\n1,9,1\n")


@pytest.mark.parametrize(
    ("delimiter", "cells", "total"),
    [
        (";", ["1,5", "2,250"], 3.75),
        (",", ['"1,200"', "3"], 1203),
        (";", ["1.234,5", "2"], 1236.5),
        (",", ["1.234", "2"], 3.234),
        (",", ["１２", "1e1"], 22),
    ],
)
def test_numbers_in_local_spellings(delimiter, cells, total):
    assert table(f"a{delimiter}n\n0{delimiter}{cells[0]}\n1{delimiter}{cells[1]}\n", counts="n").n == pytest.approx(
        total
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,b\n0,1\n", "one row"),
        (TEXT + "0,1\n1,1,1\n", "ragged: line 32 has 2 cells"),
        (TEXT + "0,1,1,1\n", "ragged: line 32 has 4 cells"),
        (TEXT.replace("0", "no").replace("1", "yes") + "yes", "ragged: line 32"),
        ("a,b\n" + BODY, "ragged: line 2"),
        ('a,b,c\n0,1,"open\n' + BODY, "line 2.*quote left open"),
        ("male,smoker,young\n" + "male,never,old\nfemale,smoker,young\n" * 9, "Cannot tell"),
        ("a,b,a\n" + BODY, "Duplicate"),
        ("a,b,c\nFirst,Second,Third\n" + BODY, "both look like headers"),
        ("a,b,c\n,,(kg)\n" + BODY, r"\(kg\)"),
        ("a;n\n0;1.200\n1;3\n", r"'1\.200'"),
        (gzip.compress(TEXT.encode())[:-12], "cut short"),
        (workbook(data=CELLS)[:-50], "xlsx"),
        (workbook(data=[["a", "b"], [0, "=A2"], [1, "=A3"]]), "formulas"),
        (b"\xd0\xcf\x11\xe0\0\0", "Excel"),
        (bytes(range(256)), "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_bad_files(content, message):
    with pytest.raises(ebm.InputError, match=message):
        table(content, counts="n" if content[:3] == "a;n" else None)


@pytest.mark.slow
def test_damaged_files_give_a_table_or_a_named_error():
    rng, outcomes = np.random.default_rng(0), set()
    sources = [form.encode() if isinstance(form, str) else form for form in FORMS.values()]
    for _ in range(1500):
        content = bytearray(sources[rng.integers(len(sources))][: rng.integers(1, 300)])
        for place in rng.integers(len(content), size=rng.integers(4)):
            content[place] = rng.choice(list(b',;"\n\r\t #.-9e\x00\xff'))
        try:
            outcomes.add(table(bytes(content)).x.max())
        except ebm.InputError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", *(f"utf-{n}{order}" for n in (16, 32) for order in ("", "-le", "-be"))]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("heading", ["a,b", "café,b", "größe,b", "niño,año", "£,€", "µg,°C", "“q”,N°"])
def test_short_files_in_every_encoding(heading, encoding):
    for labels in [("0", "1"), ("não", "sim"), ("-", "+")]:
        for rows in (2, 3, 30):
            text = heading + "\n" + "".join(f"{labels[i % 2]},{labels[i % 2]}\n" for i in range(rows))
            sheet = ebm.read_table(io.BytesIO(text.encode(encoding)), header=True)
            assert sheet.names == heading.split(",")
            assert tuple(map(str, sheet.columns[0].values)) == labels
            assert bool(sheet.notes) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("labels", [("×", "✓"), ("いいえ", "はい"), ("нет", "да"), ("é", "è")])
def test_symbols_and_other_scripts(labels, encoding):
    text = "a,b\n" + "".join(f"{labels[a]},{labels[b]}\n" for a, b in X[:, :2])
    assert set(ebm.read_table(io.BytesIO(text.encode(encoding))).columns[0].values) == set(labels)


@pytest.mark.parametrize(("labels", "encoding"), [("✓✗", "utf-8"), ("√×", "utf-8"), ("ÄÖ", "cp1252")])
@pytest.mark.parametrize("heading", ["a,b,c", "q1,q2,q3", "fever,cough,rash"])
def test_a_table_of_symbols_is_read_whatever_its_cells(labels, encoding, heading):
    rng = np.random.default_rng(0)
    for rows in [5, 30, 200] * 5:
        cells = rng.choice(list(labels), (rows, 3))
        text = "\n".join([heading, *map(",".join, cells)])
        column = ebm.read_table(io.BytesIO(text.encode(encoding)), header=True).columns[0]
        assert [column.values[code] for code in column.codes] == cells[:, 0].tolist()


def test_one_accent_late_in_a_long_file():
    for encoding in ("utf-8", "cp1252"):
        content = ("a,b\n" + "no,no\n" * 40_000 + "né,no\n" + "no,no\n" * 99).encode(encoding)
        assert ebm.read_table(io.BytesIO(content)).columns[0].values == ("no", "né")
