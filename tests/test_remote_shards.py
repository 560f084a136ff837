"""Shards read by URL from real servers on loopback: HTTP with and without ranges, and S3."""

import asyncio
import contextlib
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs
import torch
from aiohttp import web
from jobs import assert_same_run
from moto.server import ThreadedMotoServer
from torch import nn

import trainlab as tl

FIELDS, PATTERN = ("x.npy", "y.npy"), "shard-00000{0..3}.tar"


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).numpy()
    samples = ({"__key__": f"s{at}", "x.npy": x, "y.npy": 2 * x} for at, x in enumerate(inputs))
    tl.write_shards(samples, tmp_path / "served", max_samples=10)
    return tmp_path / "served"


@contextlib.contextmanager
def with_ranges(folder, fails=lambda: False):
    @web.middleware
    async def failing(request, handler):
        return web.Response(status=503) if fails() else await handler(request)

    (application := web.Application(middlewares=[failing])).router.add_static("/", folder)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


@contextlib.contextmanager
def without_ranges(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@contextlib.contextmanager
def bucket(folder):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "for-tests")
        s3fs.S3FileSystem.clear_instance_cache()
        (system := s3fs.S3FileSystem()).makedirs("speech", exist_ok=True)
        system.pipe({f"speech/{path.name}": path.read_bytes() for path in folder.glob("*.tar")})
        yield "s3://speech/"
    server.stop()


def fit(data, run_dir, steps=12, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    options |= {"train": data, "batch_size": 8, "run_dir": run_dir, "progress": False}
    return tl.Trainer(model, nn.MSELoss(), torch.optim.Adam(model.parameters()), **options).fit(steps=steps)


def room_for(count, folder):
    return (count + 0.5) * (folder / "shard-000000.tar").stat().st_size / 1e9


@pytest.mark.parametrize("kind", [tl.Shards, functools.partial(tl.ShardStream, shuffle=8)], ids=["indexed", "stream"])
@pytest.mark.parametrize(("server", "room"), [(with_ranges, 1), (without_ranges, 4), (bucket, 1)])
def test_a_resumed_run_on_urls_is_the_local_run(local, tmp_path, server, room, kind):
    fit(kind(local, FIELDS), tmp_path / "local")
    with server(local) as url:
        for steps, workers in [(7, 0), (12, 2 if kind is tl.Shards else 0)]:
            data = kind(url + PATTERN, FIELDS, cache=tmp_path / "cache", cache_gb=room_for(room, local))
            fit(data, tmp_path / "remote", steps, num_workers=workers)
    assert_same_run(tmp_path / "remote", tmp_path / "local")
    assert len(list((tmp_path / "cache" / "downloads").glob("*.shard"))) == room


@pytest.mark.parametrize("server", [without_ranges, bucket])
def test_a_folder_and_a_glob_are_listed(local, server):
    with server(local) as url:
        assert tl.Shards(url).names == tl.Shards(url + "*.tar").names == tl.Shards(local).names
        with pytest.raises(tl.TrainlabError, match="shard-000004.tar cannot be read"):
            tl.Shards(url + "shard-00000{3..4}.tar")


@pytest.mark.parametrize("kind", [tl.Shards, tl.ShardStream])
def test_an_outage_of_the_server_blames_no_sample(local, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda seconds: threading.Event().wait(seconds / 20))
    refusals = []

    class Outage(tl.Plugin):
        def on_step(self, training, step):
            refusals.extend([True] * {2: 2, 6: 150 if kind is tl.Shards else 12}.get(step.number, 0))

    fit(kind(local, FIELDS), tmp_path / "local")
    with with_ranges(local, fails=lambda: refusals and refusals.pop()) as url:
        run = fit(kind(url + PATTERN, FIELDS, cache_gb=room_for(1, local)), tmp_path / "remote", plugins=[Outage()])
    assert not refusals and run.incidents().empty
    assert_same_run(tmp_path / "remote", tmp_path / "local")


def test_what_cannot_work_is_named(local):
    with without_ranges(local) as url:
        data = tl.Shards(url + PATTERN, FIELDS, cache_gb=room_for(1, local))
        with pytest.raises(tl.TrainlabError, match="cannot send a part of a file"):
            data[0]
        with pytest.raises(tl.TrainlabError, match="more than the cache holds"):
            next(iter(tl.ShardStream(url + PATTERN, cache_gb=1e-6)))
    with with_ranges(local) as url:
        data = tl.Shards(url.replace("://", "://me:hunter2@") + PATTERN + "?sig=hunter2", cache_gb=room_for(1, local))
        (local / "shard-000000.tar").write_bytes((local / "shard-000001.tar").read_bytes())
        with pytest.raises(tl.TrainlabError, match="has changed on its server") as raised:
            data[0]
        assert "hunter2" not in str(raised.value) + repr(data)
