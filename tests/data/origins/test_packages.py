"""Installed packages are read one document each, so that no package is both trained on and held out."""

import pytest

from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.origins.sources import find_parts


def install(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return f"packages:{folder}"


def texts(corpus):
    return [bytes(ids[:-1].tolist()).decode() for ids in corpus.documents()]


def test_a_package_is_its_own_files_in_order(tmp_path, caplog):
    files = {
        "b/z.py": b"def f():\r\n    if a:\r\n          return '    '\r\n",
        "b/sub/a.py": "# coding: latin-1\nname = 'é'\n".encode("latin-1"),
        "b/_vendor/a/copy.py": b"copied = 1\n",
        "b/table.py": b"0,\n" * 100_000,
        "b/notes.txt": b"no code",
        "a/__init__.py": b"x = 1\n",
        "a/broken.py": b"\xff\xfe\xff",
        "a-1.0.dist-info/hook.py": b"y = 1\n",
    }
    assert texts(open_corpus(install(tmp_path, files))) == [
        "# a/__init__.py\nx = 1\n\n# a/broken.py\n\n",
        "# b/sub/a.py\n# coding: latin-1\nname = 'é'\n\n# b/z.py\ndef f():\n\tif a:\n\t\t  return '    '\n\n",
    ]
    assert "broken.py" in caplog.text


def test_whole_packages_are_held_out_and_a_changed_file_is_read_again(tmp_path):
    source = install(tmp_path, {f"p{n}/{name}.py": f"x = {n}\n".encode() for n in range(20) for name in "ab"})
    corpus = open_corpus(source, validation_fraction=0.3)
    assert all(text.count("x = ") == 2 for text in texts(corpus) + texts(corpus.validation))
    assert corpus.num_documents + corpus.validation.num_documents == 20
    install(tmp_path, {"p3/b.py": b"changed = True\n"})
    assert "changed" in "".join(texts(open_corpus(source)))


@pytest.mark.slow
def test_without_a_folder_it_reads_this_pythons_and_an_empty_folder_is_refused(tmp_path):
    assert len(find_parts("packages:", None, None, "train")) > 20
    with pytest.raises(DataError, match="name a site-packages folder"):
        open_corpus(f"packages:{tmp_path}")
