"""Loopback servers that answer the real W&B and Comet clients.

They were written from the requests that the clients make and the fields that they read. They show that trainlab uses
the clients properly, and not that the real services behave alike.
"""

import base64
import gzip
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

KEY = "k3y" + "0123456789" * 3 + "abcdefg"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _serve(self):
        body, server = self._body(), self.server
        with server.lock:
            server.requests += 1
            if not self.path.startswith("/"):
                server.strays.append(self.path)
                status, answer = 403, {}
            elif server.down(self.path):
                status, answer = server.down_status, {}
            else:
                status, answer = server.answer(self.command, unquote(self.path), self.headers, body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_CONNECT = _serve

    def log_message(self, *arguments):
        pass


class StandIn(ThreadingHTTPServer):
    """Also the clients' proxy, which forwards nothing: a request for any other host ends in `strays`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.requests, self.strays, self.faults = 0, [], []
        self.down, self.down_status = lambda path: False, 503

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(error := sys.exception(), ConnectionError):  # a client may be killed in mid-request
            self.faults.append(repr(error))

    def environment(self, home):
        """Variables under which no client finds a login, reports errors, probes the machine or passes this server."""
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), self.url) | {"NO_PROXY": "127.0.0.1"}
        return {
            **proxies,
            **{name.lower(): value for name, value in proxies.items()},
            "HOME": str(home),
            "NETRC": f"{home}/.netrc",
            "WANDB_CONFIG_DIR": str(home),
            "WANDB_CACHE_DIR": str(home),
            "WANDB_DATA_DIR": str(home),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "COMET_ERROR_TRACKING_ENABLE": "false",
            "COMET_INTERNAL_REPORTING": "false",
            "COMET_AUTO_LOG_ENV_DETAILS": "false",
            "COMET_URL_OVERRIDE": f"{self.url}/clientlib/",
        }


class WandBServer(StandIn):
    """Runs, their files, artifacts and one sweep. Each GraphQL operation is answered by the method of its name."""

    def __init__(self):
        super().__init__()
        self.runs, self.blobs, self.artifacts, self.trials, self.sweep = {}, {}, [], [], {}

    def rows(self, run):
        return [json.loads(line) for line in self.runs[run]["history"]]

    def config(self, run):
        return {name: one["value"] for name, one in json.loads(self.runs[run]["config"]).items()}

    def artifact(self, name):
        """The committed version that NAME:ALIAS stands for. An alias belongs to the last version that took it."""
        collection, alias = name.split(":")
        versions = [one for one in self.artifacts if one["artifactCollectionName"] == collection and one["committed"]]
        named = [one for one in versions if alias in (f"v{one['id']}", *(each["alias"] for each in one["aliases"]))]
        return named[-1] if named else None

    def answer(self, method, path, headers, body):
        if path.startswith("/blobs/"):
            if method == "PUT":
                self.blobs[path.removeprefix("/blobs/")] = body
            return 200, self.blobs[path.removeprefix("/blobs/")] if method == "GET" else b""
        key = base64.b64decode(headers["Authorization"].split()[1]).decode().removeprefix("api:")
        if key != KEY:
            return 401, {"errors": [{"message": f"the key {key} is not known"}]}
        request = json.loads(body)
        if path.endswith("/file_stream"):
            return 200, self._stream(self.runs[path.split("/")[-2]], request)
        operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        return 200, {"data": getattr(self, operation)(**request.get("variables") or {})}

    def _stream(self, run, request):
        files = request.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            assert chunk["offset"] <= len(run["history"])
            run["history"][chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        if chunk := files.get("wandb-summary.json"):
            run["summary"] = chunk["content"][-1]
        if request.get("complete"):
            run["exitcode"] = request["exitcode"]
        return {"exitcode": None, "limits": {}}

    def _address(self, name):
        return f"{self.url}/blobs/{quote(name)}"

    def _project(self, name="trainlab", entity="me"):
        return {"id": name, "internalId": name, "name": name, "entity": {"id": entity, "name": entity}}

    def Viewer(self):
        return {"viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self):
        return {"serverInfo": {"features": []}}

    def RunResumeStatus(self, name, project, entity=None):
        bucket = (run := self.runs.get(name)) and {
            "id": name,
            "name": name,
            "config": run["config"],
            "tags": run.get("tags", []),
            "summaryMetrics": run["summary"],
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps(run["history"][-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": json.dumps({"t": {}}),
        }
        return {"model": self._project(project, entity or "me") | {"bucket": bucket}}

    def UpsertBucket(self, **given):
        name = given.get("name") or given["id"]
        run = self.runs.setdefault(name, {"name": name, "entity": "me", "history": [], "summary": "{}"})
        run |= {key: value for key, value in given.items() if value}
        bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "config": run["config"]}
        more = {"project": self._project(run["project"], run["entity"]), "historyLineCount": len(run["history"])}
        return {"upsertBucket": {"bucket": bucket | more | {"sweepName": run.get("sweep")}}}

    def CreateRunFiles(self, run, files, **place):
        files = [{"name": name, "uploadUrl": self._address(f"{run}/{name}")} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def ArtifactType(self, **place):
        return {"project": None}

    def XXHashDigestsEnabled(self, **place):
        return {"entity": {"xxhashDigestsEnabled": False}}

    def FetchArtifactDigestAlgorithm(self, **place):
        return {"project": None}

    def CreateArtifact(self, input):
        self.artifacts.append(one := input | {"id": str(len(self.artifacts)), "committed": False, "files": []})
        return {"createArtifact": {"artifact": {"id": one["id"], "state": "PENDING", "artifactSequence": {}}}}

    def CreateArtifactManifest(self, artifactID, **rest):
        return {"createArtifactManifest": self._manifest(artifactID)}

    def UpdateArtifactManifest(self, artifactManifestID, **rest):
        return {"updateArtifactManifest": self._manifest(artifactManifestID)}

    def _manifest(self, number):
        file = {"id": number, "uploadUrl": self._address(f"manifest-{number}"), "uploadHeaders": []}
        return {"artifactManifest": {"id": number, "file": file}}

    def CreateArtifactFiles(self, input):
        edges = []
        for file in input["artifactFiles"]:
            self.artifacts[int(number := file["artifactID"])]["files"].append(file["name"])
            address = self._address(f"artifact-{number}/{file['name']}")
            edges.append({"node": {"uploadUrl": address, "uploadHeaders": [], "artifact": {"id": number}}})
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, artifactID):
        (one := self.artifacts[int(artifactID)])["committed"] = True
        return {"commitArtifact": {"artifact": {"id": artifactID, "digest": one["digest"]}}}

    def ClientIDMapping(self, clientID):
        return {
            "clientIDMapping": next({"serverID": one["id"]} for one in self.artifacts if one["clientID"] == clientID)
        }

    def ArtifactMembershipByName(self, entity, project, name, **rest):
        if not (one := self.artifact(name)):
            return {"project": {"artifactCollectionMembership": None}}
        title, common = one["artifactCollectionName"], {"id": one["id"], "versionIndex": int(one["id"])}
        common |= {"createdAt": "2026-01-01T00:00:00"}
        collection = {"__typename": "ArtifactSequence", "name": title, "project": self._project(project, entity)}
        own = [each["alias"] for each in one["aliases"] if self.artifact(f"{title}:{each['alias']}") is one]
        aliases = [{"__typename": "ArtifactAlias", "id": alias, "alias": alias} for alias in [*own, f"v{one['id']}"]]
        artifact = common | {
            "__typename": "Artifact",
            "artifactSequence": collection,
            "artifactType": {"name": one["artifactTypeName"]},
            "metadata": one["metadata"],
            "digest": one["digest"],
            "state": "COMMITTED",
            "fileCount": len(one["files"]),
            "size": 0,
            "tags": [],
            "ttlDurationSeconds": -1,
            "ttlIsInherited": True,
            **dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"]),
        }
        membership = {"__typename": "ArtifactCollectionMembership", "aliases": aliases, "artifact": artifact}
        return {"project": {"artifactCollectionMembership": common | membership | {"artifactCollection": collection}}}

    def FetchArtifactManifest(self, id):
        return {"artifact": {"currentManifest": {"file": {"directUrl": self._address(f"manifest-{id}")}}}}

    def GetArtifactMembershipFileUrls(self, collection, alias, **rest):
        one = self.artifact(f"{collection}:{alias}")
        edges = [
            {"node": {"__typename": "File", "name": name, "directUrl": self._address(f"artifact-{one['id']}/{name}")}}
            for name in one["files"]
        ]
        files = {"pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}, "edges": edges}
        found = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
        return {"project": {"artifactCollection": found}}

    def SweepWithRuns(self, **place):
        return {"project": {"sweep": {"config": json.dumps(self.sweep), "runs": {"edges": []}}}}

    def CreateAgent(self, **place):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def Heartbeat(self, **state):
        commands = []
        if self.trials:
            name, chosen = self.trials.pop(0)
            options = {key: {"value": value} for key, value in chosen.items()}
            commands.append({"type": "run", "run_id": name, "program": "", "args": options})
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}


class CometServer(StandIn):
    """Experiments, with the messages and files that each was sent."""

    def __init__(self):
        super().__init__()
        self.experiments, self.posts, self.metric_statuses = [], [], []

    def answer(self, method, path, headers, body):
        path, _, query = path.partition("?")
        request = json.loads(body) if body.startswith(b"{") else {"query": query, "body": body}
        if path.endswith("experiment/metric") and self.metric_statuses:
            return self.metric_statuses.pop(0), {"msg": "Not now", "code": 0, "sdk_error_code": 0}
        self.posts.append((path, request))
        if path.endswith(("logger/add/run", "logger/get/run")):
            if request["apiKey"] != KEY:
                return 400, {"sdk_error_code": 90212}
            name = request.get("previousExperiment") or request["experimentKey"]
            if request.get("getOrCreateEnabled") is False and name in self.experiments:
                return 400, {"sdk_error_code": 90999}
            self.experiments += [name] * (name not in self.experiments)
            return 200, {"runId": name, "project_id": "general", "focusUrl": f"{self.url}/me/general/"}
        if path.endswith("status-report/update"):
            return 200, {"is_alive_beat_duration_millis": 10_000, "gpu_monitor_interval_millis": 60_000}
        return 200, {"version": "4.0.0", "code": 200, "healthy": True, "msg": "Healthy Server"}
