import gzip
import io
import json
import tracemalloc

import pandas as pd
import pytest

from rjax.io.labels import described, labels_in
from rjax.io.table_formats import Wanted
from rjax.io.texts import read_texts

TEXTS = ['Good, "very" good', "Two\nlines; dull"]
CLEAN = 'text,stars\n"Good, ""very"" good",4.5\n"Two\nlines; dull",1.25\n'


FRAME = pd.DataFrame({"text": TEXTS, "stars": [4.5, 1.25]})


def read(tmp_path, content, suffix=".csv", needed=("text", "stars"), **options):
    file = tmp_path / f"texts{suffix}"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(file, Wanted(needed, **options))


def values(table, name):
    return labels_in(table, name, range(len(table.lines)))[0]


def written(write, **options):
    write(file := io.BytesIO(), index=False, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (CLEAN, ".csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ".CSV"),
        (
            'Reviews, in text\n\n Text ;STARS;\nGood, "very" good;4,5;\n;;\n'
            '"Two\nlines; dull";1,25\n\n',
            ".csv",
        ),
        (
            'sep=;\nstars;text\n4.5; "Good, ""very"" good"\nstars;text\n1.25;"Two\nlines; dull"',
            ".csv",
        ),
        ('text\tstars\nGood, "very" good\t4.5\n"Two\nlines; dull"\t1.25\n', ".tsv"),
        (
            '{"Text": "Good, \\"very\\" good", "stars": 4.5}\r\n\r\n'
            '{"stars": "1.25", "text": "Two\\nlines; dull"}',
            ".jsonl",
        ),
        (FRAME.to_csv(sep="\t", index=False).encode("utf-16"), ".txt"),
        (("Café\n" + FRAME.to_csv(sep=";", decimal=",", index=False)).encode("cp1252"), ".csv"),
        (gzip.compress(CLEAN.encode(), mtime=0), ".csv.gz"),
        (written(FRAME.to_excel, startrow=2), ".xlsx"),
        (written(FRAME.to_parquet), ".parquet"),
        (FRAME.to_json(orient="records", indent=1), ".json"),
        (FRAME.to_json(), ".json"),
        (FRAME.to_json(orient="records", lines=True), ".json"),
        (json.dumps({"data": FRAME.to_dict("records")}), ".json"),
    ],
    ids=lambda given: given if len(given) < 9 else "",
)
def test_a_table_as_people_save_it_is_the_clean_one(content, suffix, tmp_path):
    table = read(tmp_path, content, suffix)
    assert table.cells("text") == TEXTS
    assert values(table, "stars").tolist() == [4.5, 1.25]


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ('\ufeff"Yes", he said\r\n\r\n text \r\n', ".txt"),
        ('text\n"Yes", he said\ntext\n', ".csv"),
        ('text\tn\n"Yes", he said\t1\ntext\t2\n', ".tsv"),
    ],
)
def test_typed_lines_keep_their_quotes_and_commas(content, suffix, tmp_path):
    assert read(tmp_path, content, suffix, ["text"]).cells("text") == ['"Yes", he said', "text"]


def test_a_whole_book_in_a_cell_is_read(tmp_path):
    book = "word " * 40_000 + "end"
    assert read(tmp_path, f'text,stars\n"{book}",1\nshort,2\n').cells("text") == [book, "short"]


def test_few_whole_numbers_and_words_are_categories(tmp_path):
    rows = [f'a,{n % 2},{n},{["Good", "good", "bad"][n % 3]},"1,{n:03}.5"' for n in range(30)]
    names = "text", "label", "year", "flag", "price"
    table = read(tmp_path, "\n".join([",".join(names), *rows, ",1,2,true,3"]), needed=names)
    assert [values(table, name).dtype.kind for name in names[1:]] == ["i", "f", "U", "f"]
    assert (len(set(values(table, "flag"))), values(table, "price")[2]) == (2, 1002.5)
    assert table.counts["blank"] == 1


def test_true_is_one_and_missing_labels_are_masked(tmp_path):
    cells = ["True", "1", "1.0", "FALSE", "NA", "", "0"]
    found = values(
        read(tmp_path, "text,stars\n" + "\n".join(map("t{0[0]},{0[1]}".format, enumerate(cells)))),
        "stars",
    )
    assert found.tolist() == [1, 1, 1, 0, None, None, 0]
    assert described(found) == "2 categories (0, 1); 2 missing, and left out for this variable"


def test_only_quoted_whitespace_is_kept(tmp_path):
    table = read(tmp_path, 'text,stars\n" a \n",1\n b  ,2\n"\nc , d " ,3\n"caf\xe9\t",4 ')
    assert table.cells("text") == [" a \n", "b", "\nc , d ", "café\t"]
    assert table.lines == [2, 4, 5, 7]
    assert read(tmp_path, '{"text": " a\\n"}', ".jsonl", ["text"]).cells("text") == [" a\n"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_sample_is_fair_and_its_memory_does_not_grow_with_the_file(suffix, tmp_path):
    def sampled(count):
        frame = pd.DataFrame({"text": [f"{n} {'word ' * 40}end" for n in range(count)], "stars": 1})
        is_csv, file = suffix == ".csv", tmp_path / f"texts{suffix}"
        file.write_text(
            frame.to_csv(index=False) if is_csv else frame.to_json(orient="records", lines=True)
        )
        tracemalloc.start()
        table = read_texts(file, Wanted(length=16, tokens=900))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(table.lines) + table.counts["beyond_tokens"] == count
        assert sum(table.lines) / len(table.lines) == pytest.approx(count / 2, rel=0.15)
        return most

    assert sampled(60_000) < 1.1 * sampled(20_000)


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
def test_one_column_of_many_blocks(suffix, tmp_path):
    texts = [*map(str, range(5000)), "text"]
    table = read(tmp_path, "\n".join(["text"] * (suffix == ".csv") + texts), suffix, ["text"])
    assert table.cells("text") == texts


@pytest.mark.parametrize("word", ["café ", "é ", "日本語"])
@pytest.mark.parametrize("start", ["", "a"])
def test_a_first_line_of_megabytes_is_still_utf_8(start, word, tmp_path):
    text = (start + word * 1_500_000).strip()
    (cell,) = read(tmp_path, text, ".txt", ["text"], length=4).cells("text")
    assert cell == text[:256] + text[-256:]


def test_a_huge_cell_keeps_only_its_ends(tmp_path):
    (cell,) = read(tmp_path, "start " + "x " * 10**6 + "end", ".txt", ["text"], length=4).cells(
        "text"
    )
    assert (cell[:5], cell[-3:], len(cell)) == ("start", "end", 512)


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (
            "Reviews\nreview;stars\na;1\n",
            ".csv",
            "no column 'text'; its columns are 'review', 'stars'",
        ),
        ("text,Text\na,b\n", ".csv", "2 columns 'text'"),
        ("text,stars\na,1\nb, c,2\n", ".csv", "line 3 .* more cells"),
        ('text,stars\na,1\n"b,2\nc,3\n', ".csv", "unbalanced quotes: in the row at line 3"),
        ('text\tstars\n"a\t1\nb\t2\n12"\t3\n', ".tsv", "line 2 .* closes only in line 4"),
        ('text,stars\nz,1\n"a,1\nb,2\n12",3\n', ".csv", "line 3 .* look like rows"),
        ('{"text": "\\ud83d", "stars": 1}', ".jsonl", "line 1 .* half of an emoji"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], ".csv.gz", "cut short"),
        ("text,stars\na,1\nb,2\nc,many\n", ".csv", "holds numbers, but line 4"),
        ("text;stars\na;1,250\nb;900\n", ".csv", "decimals or thousands"),
        ("text,stars\n", ".csv", "has no texts"),
        ('{"text": "a"}\n{"text": "b"\n', ".jsonl", "line 2 .* not one JSON object"),
        ("text\n".encode("utf-16-le"), ".txt", "zero bytes"),
        ("text\n", ".xlsx", "not a readable .xlsx"),
        ("text\n", ".docx", r"must be a \.txt"),
    ],
)
def test_an_ambiguous_file_names_the_cause(content, suffix, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        values(read(tmp_path, content, suffix), "stars")
