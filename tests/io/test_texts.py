import pytest

from rjax.io.texts import read_texts

TEXTS = ['Good, "very" good', "Two\nlines; dull"]
CLEAN = 'text,stars\n"Good, ""very"" good",4.5\n"Two\nlines; dull",1.25\n'


def read(tmp_path, content, suffix=".csv"):
    file = tmp_path / f"texts{suffix}"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(file)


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
    ],
)
def test_a_table_as_people_save_it_is_the_clean_one(content, suffix, tmp_path):
    table = read(tmp_path, content, suffix)
    assert table.cells("text") == TEXTS
    assert table.values("stars").tolist() == [4.5, 1.25]


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ('\ufeff"Yes", he said\r\n\r\n text \r\n', ".txt"),
        ('text\n"Yes", he said\ntext\n', ".csv"),
        ('text\tn\n"Yes", he said\t1\ntext\t2\n', ".tsv"),
    ],
)
def test_typed_lines_keep_their_quotes_and_commas(content, suffix, tmp_path):
    assert read(tmp_path, content, suffix).cells("text") == ['"Yes", he said', "text"]


def test_a_whole_book_in_a_cell_is_read(tmp_path):
    book = "word " * 40_000 + "end"
    assert read(tmp_path, f'text,stars\n"{book}",1\nshort,2\n').cells("text") == [book, "short"]


def test_few_whole_numbers_and_words_are_categories(tmp_path):
    rows = [f'a,{n % 2},{n},{["Good", "good", "bad"][n % 3]},"1,{n:03}.5"' for n in range(30)]
    table = read(tmp_path, "\n".join(["text,label,year,flag,price", *rows, ",1,2,true,3"]))
    assert [table.values(name).dtype.kind for name in table.names[1:]] == ["i", "f", "U", "f"]
    assert (len(set(table.values("flag"))), table.values("price")[2], table.blank) == (2, 1002.5, 1)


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
        ("text,stars\na,1\nb,\n", ".csv", "no stars in line 3"),
        ("text,stars\na,1\nb,2\nc,n/a\n", ".csv", "holds numbers, but line 4"),
        ("text;stars\na;1,250\nb;900\n", ".csv", "decimals or thousands"),
        ("text,stars\n", ".csv", "has no texts"),
        ('{"text": "a"}\n{"text": "b"\n', ".jsonl", "line 2 .* not one JSON object"),
        ("café\n".encode("cp1252"), ".txt", "not in the encoding UTF-8"),
        ("text\n".encode("utf-16-le"), ".txt", "as UTF-16 does"),
        ("text\n", ".xlsx", r"must be a \.txt"),
    ],
)
def test_an_ambiguous_file_names_the_cause(content, suffix, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, suffix).values("stars")
