"""Files that would decode as text but are not the text: archives, and placeholders for data."""

import re

from clanker.errors import UsageError

HEAD_BYTES = 512
_SIGNATURES = {
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive. Unpack it, and name its folder",
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or export it as text or CSV",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|!<arch>\n|07070[127][0-9A-Fa-f]{70}": (
        "an archive. Unpack it, and name its folder"
    ),
    rb"WARC/\d\.\d+\r?\n": "a web archive, with headers. Extract its text first",
    rb"%PDF-\d": "a PDF file. Extract its text first",
    rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/": (
        "a git-lfs pointer, not the data. Fetch the data with `git lfs pull`"
    ),
    rb"# xet version \d": "a Xet pointer, not the data. Fetch the data with `hf download`",
    rb"(\.\./)*(\.git)?/annex/objects/": (
        "a git-annex pointer, not the data. Fetch the data with `git annex get`"
    ),
    rb"(\.\./)+blobs/[0-9a-f]{40,64}\s*\Z": (
        "a link into the Hub's cache that was copied as a file. Copy what it points to"
    ),
    rb"outs:\r?\n- (md5|hash):": "a DVC pointer, not the data. Fetch the data with `dvc pull`",
}
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def refuse_if_not_text(head: bytes, name: str, *, holds_records: bool) -> None:
    """`head` is the file's first HEAD_BYTES, decompressed."""
    for signature, explanation in _SIGNATURES.items():
        if re.match(signature, head):
            raise UsageError(f"{name} is {explanation}.")
    if holds_records and _WEB_PAGE.match(head):
        raise UsageError(f"{name} is a web page, not the data. Its download may have failed.")
