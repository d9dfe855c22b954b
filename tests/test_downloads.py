"""Downloads, against a server on the loopback address."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rslr.base import downloads
from rslr.base.downloads import Source, fetch, unpack
from rslr.datasets.photos import PHOTO_SETS, domain_folder
from rslr.errors import InputError


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Call it with bytes to get an address that serves them; with None, one that gives 404."""
    pages = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages[int(self.path[1:])]
            self.send_response(404 if page is None else 200)
            self.end_headers()
            self.wfile.write(page or b"")

    def add(page):
        pages.append(page)
        return f"http://127.0.0.1:{server.server_port}/{len(pages) - 1}"

    monkeypatch.setenv("RSLR_DOWNLOAD", "1")
    monkeypatch.setenv("RSLR_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("RSLR_CACHE", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield add
        server.shutdown()


@pytest.fixture(params=["zip", "gztar"])
def archive(request, miniature_root, tmp_path):
    made = shutil.make_archive(tmp_path / "archive", request.param, miniature_root, "OfficeHomeDataset_10072016")
    return Path(made).read_bytes()


def publish(monkeypatch, urls, size=40):
    spec = PHOTO_SETS["office_home"]
    monkeypatch.setitem(PHOTO_SETS, "office_home", replace(spec, urls=urls, sizes=dict.fromkeys(spec.sizes, size)))


def test_the_next_source_is_tried_after_a_bad_one(serve, archive, monkeypatch, tmp_path):
    pages = [None, b"<html>Sign in</html>", archive[: len(archive) // 2], archive]
    publish(monkeypatch, dict.fromkeys(map(serve, pages)))
    folder = domain_folder("office_home", "Real World")
    assert folder == tmp_path / "data/office_home/Real World" and len(list(folder.rglob("*.jpg"))) == 40


@pytest.mark.parametrize(("content", "size", "cause"), [(None, 41, "holds"), ("0" * 32, 40, "differ")])
def test_wrong_content_is_not_kept(serve, archive, monkeypatch, tmp_path, content, size, cause):
    publish(monkeypatch, {serve(archive): content}, size)
    with pytest.raises(InputError, match=f"(?s){cause}.*Download it from"):
        domain_folder("office_home", "Art")
    assert not list((tmp_path / "data").rglob("*.jpg"))


def test_a_file_is_verified_by_its_hash_and_a_read_only_folder_is_left_alone(serve, tmp_path):
    (tmp_path / "data").mkdir(0o555)
    known = hashlib.sha256(b"digits").hexdigest()
    path = fetch("usps.bz2", [Source(serve(b"dig"), known), Source(serve(b"digits"), known)], "")
    assert path == tmp_path / "cache/downloads/usps.bz2" and path.read_bytes() == b"digits"


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile("a.zip", "w") as zipped:
        zipped.writestr("../outside", "x")
    with tarfile.open("a.tar", "w") as tarred:
        tarred.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    unpack(Path("a.zip"), tmp_path / "inside")
    with pytest.raises(tarfile.TarError):
        unpack(Path("a.tar"), tmp_path / "inside")
    assert not (tmp_path / "outside").exists()


def test_an_archive_past_the_limit_is_refused_from_its_header(tmp_path):
    entry = tarfile.TarInfo("huge")
    entry.size = downloads.MAX_UNPACKED_BYTES + 1
    Path("a.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(InputError, match="20 GB"):
        unpack(Path("a.tar"), tmp_path / "inside")
