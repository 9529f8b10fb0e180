import gzip

import pytest

import ebmjax as ebm

FASTA = ">one/11-15 a protein\nMK-LV\nE\n>two\nMRALVD\n"
STOCKHOLM = "# STOCKHOLM 1.0\n#=GF ID test\none/11-15 MK.\ntwo MRA\n\none/11-15 LVE\ntwo LVD\n//\n"


def letters(alignment):
    return ["".join(alignment.alphabet[a] for a in row) for row in alignment.x]


def read(tmp_path, content, **options):
    (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return ebm.read_alignment(tmp_path / "file", **options)


@pytest.mark.parametrize(
    "content",
    [
        FASTA,
        FASTA.replace("\n", "\r\n"),
        "\ufeff#A3M\n" + FASTA.replace("-L", ".L") + "\n\n",
        FASTA.lower(),
        gzip.compress(FASTA.encode(), mtime=0),
        STOCKHOLM,
    ],
)
def test_formats_agree(tmp_path, content):
    assert letters(read(tmp_path, content)) == ["MK-LVE", "MRALVD"]
    focused = read(tmp_path, content, focus="one")
    assert (letters(focused), focused.focus, focused.positions.tolist()) == (
        ["MKLVE", "MRLVD"],
        "MKLVE",
        [*range(11, 16)],
    )


@pytest.mark.parametrize(
    "content",
    [
        ">a\nACgU\n>b\nAC.U\n",
        ">a\nACgU\n>b\nAggCU\n",
        ">a\nACgU\n>b\nAgCT\n",
        "# STOCKHOLM 1.0\na ACgU\nb AC.U\n//\n",
        "# STOCKHOLM 1.0\na ACGU\nb AC-U\n#=GC RF xx.x\n//\n",
    ],
)
def test_insertions_are_left_out_and_keep_their_numbers(tmp_path, content):
    for focus in (None, "a"):
        alignment = read(tmp_path, content, focus=focus, alphabet="rna")
        assert (letters(alignment), alignment.positions.tolist()) == (["ACU", "ACU"], [1, 2, 4])


def test_dots_that_are_gaps_shift_nothing():
    assert letters(ebm.read_alignment(["AC.U", "A.CU"])) == ["AC-U", "A-CU"]


def test_other_letters_are_counted():
    sequences = ["MKLV", "MXLV", "BKXV", "MRLV"]
    dropped = ebm.read_alignment(sequences)
    assert dropped.kept.tolist() == [True, False, False, True]
    assert (
        "Dropped 2 of 4 sequences for letters outside the alphabet -ACDEFGHIKLMNPQRSTVWY: B (1), X (2)"
        in dropped.notes[0]
    )
    assert letters(ebm.read_alignment(sequences, other_letters="gap"))[2] == "-K-V"
    assert letters(ebm.read_alignment(["0110", "1001"], alphabet="10")) == ["0110", "1001"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (">a\nMKLV\n>short\nMKL\n>c\nMKLV\n", "record 2, 'short', has 3 columns"),
        (">long\nMKLVV\n>b\nMKLV\n>c\nMKLV\n", "record 1, 'long', has 5 columns"),
        ("", "no sequences"),
        ("CLUSTAL W\n\na MKLV\n", "not FASTA"),
        (STOCKHOLM[:-3], "cut short"),
        (">a\nMKéV\n", "'a' has 'é' at place 3"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(ebm.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (">101\nMKVLE\n>u\nMRVaLD\n\0>101\nMKVLE\n\0", ["MKVLE", "MRVLD", "MKVLE"]),
        ("MKVLE\r\nMRVLD\r\n\r\n-KILE\r\n", ["MKVLE", "MRVLD", "-KILE"]),
        ("# STOCKHOLM 1.0\na\tMKVLE\nb\t\tMRVLD\n#=GC\tRF\txx.xx\n//\n", ["MKLE", "MRLD"]),
        ("# STOCKHOLM 1.0\n#=GF CC\n#=GF CC   \n#=GS a DE\na MKVLE\nb MRVLD\n//\n", ["MKVLE", "MRVLD"]),
    ],
    ids=["null bytes between blocks", "one sequence a line", "tabs", "empty annotations"],
)
def test_files_as_tools_write_them(tmp_path, content, expected):
    assert letters(read(tmp_path, content)) == expected


def test_a_dot_in_the_alphabet_is_the_gap():
    alignment = ebm.read_alignment(["AC.U", "A-CU"], alphabet=".ACGU")
    assert (alignment.alphabet, letters(alignment)) == ("-ACGU", ["AC-U", "A-CU"])


def test_the_minus_strand_is_numbered_downwards(tmp_path):
    sequences = {"chrT/105-101": "GACUC", "chrU/11-15": "CACUG", "chrV/31-35": "AAGUU", "chrW/55-51": "UACUA"}
    result = ebm.contacts(sequences, focus="chrT")
    assert result.positions.tolist() == [105, 104, 103, 102, 101]
    assert result.to_frame(separation=4)[["i", "j"]].to_numpy().tolist() == [[105, 101]]
    assert result.score_mutations("G105C").iloc[0] == pytest.approx(result.score_sequences("CACUC").iloc[0])
    image = ebm.plot.contact_map(result, separation=2).axes[0].images[0]
    assert image.get_extent()[:2] == pytest.approx([100.5, 105.5])
    assert image.get_array()[0, 4] == result.scores[0, 4]
