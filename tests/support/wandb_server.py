"""Enough of Weights & Biases' server, on loopback, for the real client to chart and resume."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"name": "charts", "entity": {"name": "you"}}


class WandbServer:
    def __init__(self):
        self.histories = defaultdict(list)  # for each run's id, its rows
        self.is_down = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def environment(self, home):
        return {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self._server.server_port}",
            "WANDB_API_KEY": "k" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "online",
            **{f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")},
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            if part := request.get("files", {}).get("wandb-history.jsonl"):
                self.histories[path.split("/")[-2]][part["offset"] :] = part["content"]
            return {}
        query, name = request.get("query", ""), (request.get("variables") or {}).get("name")
        if "upsertBucket" in query:
            bucket = {"id": name, "name": name, "project": _PROJECT}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "createRunFiles" in query:  # nothing is to be uploaded
            return {"data": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {**_PROJECT, "bucket": self._resume_status(name)}}}
        return {"data": {"viewer": {"id": "you", "entity": "you", "username": "you"}}}

    def _resume_status(self, name):
        if not (rows := self.histories.get(name)):
            return None
        return {
            "id": name,
            "name": name,
            "historyLineCount": len(rows),
            "historyTail": json.dumps(rows[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.owner.is_down:
            self.send_error(503)
            return
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        request = json.loads(body) if body.startswith(b"{") else {}
        reply = json.dumps(self.server.owner.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
