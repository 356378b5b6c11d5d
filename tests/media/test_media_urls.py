"""Nothing here can look up a name or reach any socket but the mock's, even if a guard is broken: see `network`."""

import asyncio
import base64
import contextlib
import gzip
import http.server
import io
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mirada import LLM, AsyncLLM
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.engine.pools import pool_for
from mirada.media.document.item import Document
from mirada.media.fetch import addresses, download, waiting
from mirada.media.fetch.addresses import CannotFetch, allowed_addresses, is_public
from mirada.media.fetch.sources import read_source
from mirada.media.fetch.urls import Downloads, show_source
from mirada.media.fetch.waiting import PERMITS, WaitingPool
from mirada.prompt.media.items import MediaInput
from mirada.server import middleware
from tests.samples.documents import SLOW
from tests.support import serving as api
from tests.support.driving import noise, with_images

pytestmark = pytest.mark.timeout(25)  # less than a download may take

BODY = bytes(range(256)) * 10_000
OK = b"HTTP/1.0 200 OK\r\n"
WAITS = {"/silent": b"", "/headers": OK + b"x: ", "/drip": OK + b"\r\n"}


def ok(body, encoding="identity"):
    return OK + f"content-encoding: {encoding}\r\n\r\n".encode() + body


class Host(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        with contextlib.suppress(OSError):
            if self.path == "/silent":
                self.rfile.read()
            elif self.path in WAITS:
                self.wfile.write(WAITS[self.path])
                while self.wfile.write(b"x"):
                    time.sleep(0.01)
            elif self.path == "/unfinished":
                self.wfile.write(self.server.reply)
                self.server.finish.wait()
            elif self.path.startswith("/to/"):  # with a body that never ends
                self.wfile.write(f"HTTP/1.0 302 Found\r\nlocation: {self.path[4:]}\r\n\r\n".encode())
                self.rfile.read()
            else:
                self.wfile.write(self.server.reply)
        self.server.left.set()


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """Every name under .test is loopback."""
    state = SimpleNamespace(ports=set(), lookups=[], names={}, answering=threading.Event())
    state.answering.set()
    numeric, connect = socket.getaddrinfo, socket.socket.connect

    def resolve(host, port, *_, **__):
        name = host.decode() if isinstance(host, bytes) else host
        state.lookups.append(name)
        state.answering.wait()
        found = state.names.get(name, ["127.0.0.1" if name.endswith(".test") else name])
        return [numeric(each, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0] for each in found]

    def connect_to_mock(self, address):
        if address[0] != "127.0.0.1" or address[1] not in state.ports:
            raise ConnectionRefusedError("not the mock")
        connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_to_mock)
    monkeypatch.setattr(socket, "getfqdn", str)
    monkeypatch.setattr("httpx._utils.getproxies", lambda: state.proxies)
    state.proxies = {}
    yield state
    state.answering.set()
    for thread in threading.enumerate():
        if thread.name == "mirada-download":
            thread.join()


@contextlib.contextmanager
def serving(network, context=None):
    with Host(("127.0.0.1", 0), Site) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen, server.left, server.reply = [], threading.Event(), ok(BODY)
        server.finish = threading.Event()
        server.url = lambda host, path="/": f"http{'s' * bool(context)}://{host}:{server.server_port}{path}"
        network.ports.add(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.finish.set()
            server.shutdown()


@pytest.fixture
def site(network):
    with serving(network) as server:
        yield server


def limits(hosts, **media_limits):
    return Settings(allowed_media_domains=hosts, media_limits=media_limits).limits


# From IANA's registries of special-purpose addresses.
NOT_PUBLIC = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 127.255.0.1 169.254.1.1 172.16.0.0
172.31.255.255 192.0.0.8 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 198.51.100.1 203.0.113.1 224.0.0.1
239.1.1.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:db8::1
2002:7f00:1:: 3fff::1 5f00::1 fc00::1 fd12::1 fe80::1 fe80::1%1 fec0::1 ff02::1 ff0e::1"""
PUBLIC = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 2600::1 2a00::1"


@pytest.mark.parametrize(("listed", "public"), [(NOT_PUBLIC, False), (PUBLIC, True)], ids=["special", "public"])
def test_which_addresses_are_public(listed, public):
    for address in listed.split():
        for prefix in [""] if ":" in address else ["", "::ffff:", "64:ff9b::"]:
            assert is_public(prefix + address) is public, prefix + address


def test_every_address_of_a_name_is_checked(network):
    network.names = {"a.test": ["11.0.0.1", "2600::1"], "b.test": ["11.0.0.1", "10.0.0.1"]}
    assert allowed_addresses("a.test", []) == network.names["a.test"]
    assert allowed_addresses("b.test", ["b.test"]) == network.names["b.test"]
    with pytest.raises(CannotFetch, match="not public"):
        allowed_addresses("b.test", [])


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "a.test", "2130706433", "0x7f.1", "0177.1", "0177.0.0.1", "127.1", "[::ffff:127.0.0.1]"]
)
def test_loopback_is_refused_however_it_is_spelled(site, host):
    with pytest.raises(RequestError, match=r"not public|not a valid URL"):
        read_source(site.url(host), limits([]))
    assert not site.seen


def test_a_list_allows_only_its_hosts(site, network):
    allowed = limits(["A.test", "bücher.test"])
    for host in ("b.test", "www.a.test", "a.test.b.test", "a.test@b.test", "127.0.0.1"):
        with pytest.raises(RequestError, match="not in allowed_media_domains"):
            read_source(site.url(host), allowed)
    assert not site.seen and not network.lookups
    assert read_source(site.url("a.TEST"), allowed) == read_source(site.url("bücher.test"), allowed) == BODY


def test_the_checked_address_is_the_one_connected_to(site, network, monkeypatch):
    monkeypatch.setattr(addresses, "is_public", lambda _: True)
    network.names["a.test"] = ["127.0.0.2", "127.0.0.1"]  # the first refuses
    assert read_source(site.url("me:word@a.test"), limits([])) == BODY
    assert network.lookups.count("a.test") == 1
    assert site.seen[0]["host"] == f"a.test:{site.server_port}"
    assert site.seen[0]["authorization"] == "Basic " + base64.b64encode(b"me:word").decode()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_goes_by_the_name(network, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=a"
    names = ["-addext", "subjectAltName=DNS:a.test,IP:127.0.0.1"]
    subprocess.run([*make.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    context, asked = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    context.sni_callback = lambda _, name, __: asked.append(name)
    allowed = limits(["a.test", "b.test"])
    with serving(network, context) as site:
        with pytest.raises(RequestError, match="certificate verify failed"):
            read_source(site.url("a.test"), allowed)
        monkeypatch.setattr(download, "_ssl_context", lambda: ssl.create_default_context(cafile=tmp_path / "cert"))
        assert read_source(site.url("a.test"), allowed) == BODY
        with pytest.raises(RequestError, match="Hostname mismatch"):
            read_source(site.url("a.test", "/to/" + site.url("b.test")), allowed)
        assert asked == ["a.test"] * 3 + ["b.test"]
        site.left.clear()
        with pytest.raises(LeftError):
            read_source(site.url("a.test", "/silent"), allowed, leaving(lambda: len(site.seen) == 3))
        assert site.left.wait(20)


def test_every_redirect_is_checked(site, network, tmp_path):
    with serving(network) as other:
        url = site.url("me:word@a.test", "/to//to/" + other.url("b.test"))
        with pytest.raises(RequestError, match=r"redirects to 'http://b.test.* not in allowed_media_domains"):
            read_source(url, limits(["a.test"]))
        assert not other.seen
        assert read_source(url, limits(["a.test", "b.test"])) == BODY
        assert "authorization" not in other.seen[0]
    for hosts in (None, ["a.test"]):
        for target in (f"file://a.test{tmp_path}", site.url("a.test").replace("http", "ws")):
            with pytest.raises(RequestError, match="only http and https"):
                read_source(site.url("a.test", "/to/" + target), limits(hosts))
        assert read_source(site.url("a.test", "/to/" * 10 + "/"), limits(hosts)) == BODY
        with pytest.raises(RequestError, match="more than 10 redirects"):
            read_source(site.url("a.test", "/to/" * 11 + "/"), limits(hosts))


def test_a_proxy_is_used_only_without_a_guard(site, network):
    with serving(network) as proxy:
        network.proxies, proxy.reply = {"http": proxy.url("127.0.0.1")}, ok(b"proxied")
        assert read_source(site.url("a.test"), limits(["a.test"])) == BODY
        assert read_source(site.url("a.test"), limits(None)) == b"proxied"


@pytest.mark.parametrize("hosts", [None, [], ["a.test"]])
@pytest.mark.parametrize("scheme", ["http", "ftp", " http", "file"])
def test_errors_show_no_credentials(site, hosts, scheme):
    site.reply = b"HTTP/1.0 404 No\r\n\r\n"
    for user in ("me:hidden", "hidden", "me:hidden/hidden", "me:hidden@hidden", "me:hidden#", "me:hidden\n"):
        with pytest.raises(RequestError) as caught:
            read_source(scheme + site.url(f"{user}@a.test", "/none/a?key=hidden")[4:], limits(hosts))
        assert "hidden" not in str(caught.value) and "a.test" in str(caught.value)
    assert show_source("https://a.test/b@2x.png") == "'https://a.test/b@2x.png'"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"[]:@/?#%.\\ \0\né\ud800", "a.test", "xn--", "::1", "1", "99999"]), max_size=7))
def test_any_url_is_refused_in_one_line(pieces):
    with pytest.raises(RequestError) as caught:
        read_source("http://" + "".join(pieces), limits([]))
    assert "\n" not in str(caught.value)


def test_compressed_replies(site):
    for encoding, compress in {"gzip": gzip.compress, "deflate": zlib.compress}.items():
        site.reply = ok(compress(BODY), encoding)
        assert read_source(site.url("a.test")) == BODY
    site.reply = ok(gzip.compress(BODY) + gzip.compress(b"more") + bytes(9), "gzip")
    assert read_source(site.url("a.test")) == BODY + b"more"
    for reply, message in {ok(gzip.compress(BODY)[:-9], "gzip"): "cut off", ok(b"x", "br"): "not supported"}.items():
        site.reply = reply
        with pytest.raises(RequestError, match=message):
            read_source(site.url("a.test"))
    site.reply = ok(gzip.compress(bytes(50 << 20)), "gzip")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=r"media_limits\.bytes"):
            read_source(site.url("a.test"), limits(None, bytes=1 << 20))
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_slow_pdfs_leave_their_places_to_downloads(site):
    site.reply, pool, ended = ok(SLOW), WaitingPool(), threading.Event()

    def draw():
        downloads = leaving(ended.is_set)
        document = Document(read_source(site.url("a.test"), downloads=downloads), patient, downloads.check_cancelled)
        return document.draw(document.probe(), 1, 150)

    patient = limits(None, draw_seconds=3600)
    with pool:
        try:
            slow = [pool.submit(draw) for _ in range(PERMITS + 4)]
            assert pool.submit(read_source, site.url("a.test")).result() == SLOW
            assert not any(job.done() for job in slow)
        finally:
            ended.set()
    assert all(isinstance(job.exception(), LeftError) for job in slow)


@pytest.mark.parametrize(("bound", "most"), [("MOST_BYTES_ASIDE", 10), ("MOST_ASIDE", 1)])
def test_the_places_bound_what_runs_at_once_and_what_waits_between_them(monkeypatch, bound, most):
    monkeypatch.setattr(waiting, "PERMITS", 1)
    monkeypatch.setattr(waiting, "STALL_SECONDS", 3600)
    monkeypatch.setattr(waiting, bound, most)
    started, ended = threading.Semaphore(0), threading.Event()

    def job(downloaded):
        with waiting.downloading(lambda: None) as count:
            count(downloaded)
        waiting.move_to_documents(lambda: started.release() if downloaded == 10 else None)
        if downloaded != 10:
            started.release()
        ended.wait()

    with WaitingPool() as pool:
        try:
            for downloaded in (0, 10, 1):  # one draws, one waits, and one keeps its first place
                pool.submit(job, downloaded)
                started.acquire()
            last = pool.submit(int)
            with pytest.raises(TimeoutError):
                last.result(0.2)
        finally:
            ended.set()
    assert last.result() == 0


def test_a_stalled_download_leaves_its_place_and_needs_one_to_check_cancelled(monkeypatch):
    monkeypatch.setattr(waiting, "PERMITS", 1)
    monkeypatch.setattr(waiting, "STALL_SECONDS", 0)
    other_runs, other_may_end = threading.Event(), threading.Event()

    def stalls():
        with waiting.downloading(lambda: None) as count:
            count(0)
            other_runs.wait()
            count(waiting.STALL_BYTES)
            return other_may_end.is_set()

    with WaitingPool() as pool:
        stalled = pool.submit(stalls)
        pool.submit(lambda: (other_runs.set(), other_may_end.wait()))
        try:
            with pytest.raises(TimeoutError):
                stalled.result(0.2)
        finally:
            other_may_end.set()
    assert stalled.result() is True


class LeftError(Exception):
    """The request is no longer wanted."""


def leaving(when):
    def check_cancelled():
        if when():
            raise LeftError

    return Downloads(check_cancelled)


@pytest.mark.parametrize("hosts", [None, ["a.test"]])
@pytest.mark.parametrize("path", WAITS)
def test_leaving_hangs_up(site, hosts, path):
    with pytest.raises(LeftError):
        read_source(site.url("a.test", path), limits(hosts), leaving(lambda: site.seen))
    assert site.left.wait(20)


@pytest.mark.parametrize("path", WAITS)
def test_a_requests_downloads_share_one_deadline(site, path):
    with pytest.raises(RequestError, match=r"downloads take longer than 30 s .*media_limits.fetch_seconds"):
        read_source(site.url("a.test", path), limits(["a.test"]), Downloads(seconds=29.8))


def test_a_slow_lookup_holds_nobody(site, network):
    network.answering.clear()
    with pytest.raises(RequestError, match="it takes longer than 1 s"):
        read_source(site.url("a.test"), limits(["a.test"], fetch_seconds=1))
    with pytest.raises(LeftError):
        read_source(site.url("b.test"), limits(None), leaving(lambda: "b.test" in network.lookups))
    network.answering.set()
    for thread in threading.enumerate():
        if thread.name == "mirada-download":
            thread.join()
    assert not site.seen


def test_the_engine_bounds_a_requests_downloads(site, tiny_smolvlm):
    noise(1).save(file := io.BytesIO(), "png")
    site.reply, most = ok(file.getvalue()), {"fetch_bytes": 2 * file.tell()}

    def prompt(*hosts):
        return {"prompt": "<image>" * len(hosts), "multi_modal_data": {"image": list(map(site.url, hosts))}}

    with LLM(tiny_smolvlm, threads=1, allowed_media_domains=["a.test"], media_limits=most) as llm:
        with pytest.raises(RequestError, match="allowed_media_domains"):
            llm.plan(prompt("b.test"))
        assert not site.seen
        with pytest.raises(RequestError, match=r"media_limits\.fetch_bytes"):
            llm.plan(prompt("a.test", "a.test", "a.test"))
        assert len(llm.plan(prompt("a.test", "a.test"))["media"]) == 2


def test_a_server_hangs_up_for_a_client_that_leaves_and_fetches_for_the_next(site, network, tiny_smolvlm):
    def asking(path):
        return api.about({"type": "image_url", "image_url": site.url("a.test", path)})

    site.reply = ok(picture_file())
    with fetching_server(network, tiny_smolvlm, {"max_num_queued_reqs": 1}) as served:
        port = httpx.URL(served.url).port
        content = json.dumps({"messages": asking("/drip")})
        with socket.create_connection(("127.0.0.1", port)) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
            client.sendall((head + content).encode())
            api.wait_until(lambda: site.seen)
        assert site.left.wait(20)
        assert served.post(messages=asking("/")).json()["media"][0]["source_size"] == list(noise(1).size)


def picture_file(padded_to=0):
    noise(1).save(file := io.BytesIO(), "png")
    return file.getvalue().ljust(padded_to, b"\0")


def pdf_url():
    noise(1).save(file := io.BytesIO(), "pdf", resolution=150)
    return "data:application/pdf;base64," + base64.b64encode(file.getvalue()).decode()


def asking_about(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url} for url in urls]}]


@contextlib.contextmanager
def fetching_server(network, folder, server=None, **settings):
    with api.serving(folder, server, allowed_media_domains=["a.test"], **settings) as served:
        network.ports.add(httpx.URL(served.url).port)
        yield served


def queued_bytes(served):
    lines = httpx.get(f"{served.url}/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("mirada:queued_bytes"))


def test_stalled_downloads_hold_up_no_other_request_to_a_server(site, network, tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(waiting, "PERMITS", 2)
    monkeypatch.setattr(waiting, "MOST_ASIDE", 0)  # the server's own queue bounds them
    site.reply = ok(picture_file())
    urls = [site.url("a.test", path) for path in WAITS] + [site.url("a.test", "/unfinished")]
    with ThreadPoolExecutor(len(urls)) as clients, fetching_server(network, tiny_smolvlm) as served:
        stalled = [clients.submit(served.post, messages=asking_about(url)) for url in urls]
        api.wait_until(lambda: len(site.seen) == len(urls))
        for url in (pdf_url(), api.data_url(), site.url("a.test")):
            assert served.post(messages=asking_about(url)).status_code == 200
        assert not any(request.done() for request in stalled)
        served.engine.close()


def test_stalled_downloads_hold_up_no_other_request_in_python(site, tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(waiting, "PERMITS", 2)
    monkeypatch.setattr(waiting, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(waiting, "MOST_ASIDE", 3)
    site.reply = ok(picture_file())

    async def main(llm):
        async def size_of(url):
            return (await llm.plan(with_images("<image>", url)))["media"][0]["source_size"]

        stalled = [asyncio.create_task(size_of(site.url("a.test", path))) for path in WAITS]
        await asyncio.to_thread(api.wait_until, lambda: len(site.seen) == 3)
        assert await size_of(site.url("a.test")) == list(noise(1).size)
        # With these, no further download may start. What needs none still goes on.
        stalled += [asyncio.create_task(size_of(site.url("a.test", "/silent"))) for _ in range(3)]
        await asyncio.to_thread(api.wait_until, lambda: len(site.seen) == 6)
        assert await size_of(pdf_url()) == await size_of(picture_file()) == list(noise(1).size)
        assert len(site.seen) == 6 and not any(task.done() for task in stalled)

    with AsyncLLM(tiny_smolvlm, threads=1) as llm:
        asyncio.run(main(llm))


def test_the_sound_of_a_video_may_be_what_is_downloaded():
    video = MediaInput("video", b"inline", "video", sound=MediaInput("audio", "http://a.test/sound", "audio"))
    assert pool_for([video]) == "downloads"


def test_downloads_count_as_bodies_do(site, network, tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BODY_BYTES", 250_000)
    site.reply = ok(picture_file(padded_to=100_000))
    url, unfinished = site.url("a.test"), site.url("a.test", "/unfinished")
    with (
        ThreadPoolExecutor() as clients,
        fetching_server(network, tiny_smolvlm, {"max_queued_bytes": 280_000}) as served,
    ):
        assert served.post(messages=asking_about(url, url)).status_code == 200
        error = api.refusal(served.post(messages=asking_about(url, url, url)))
        assert "larger than the limit of 250000 bytes" in error["message"] and error["param"].endswith("content[2]")
        assert queued_bytes(served) == 0

        held = [clients.submit(served.post, messages=asking_about(unfinished)) for _ in range(2)]
        api.wait_until(lambda: queued_bytes(served) > 200_000)
        for stream in (False, True):
            refused = served.post(messages=asking_about(url), stream=stream)
            assert "max_queued_bytes" in api.refusal(refused, 429)["message"] and refused.headers["retry-after"] == "1"
        site.finish.set()
        assert [request.result().status_code for request in held] == [200, 200]
        assert queued_bytes(served) == 0


def test_fetch_bytes_lets_a_server_download_more_than_a_body_holds(site, network, tiny_smolvlm, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BODY_BYTES", 50_000)
    site.reply, url = ok(picture_file(padded_to=100_000)), site.url("a.test")
    queue, limit = {"max_queued_bytes": 150_000}, {"fetch_bytes": 250_000}
    with fetching_server(network, tiny_smolvlm, queue, media_limits=limit) as served:
        assert served.post(messages=asking_about(url)).status_code == 200
        assert "whole queue" in api.refusal(served.post(messages=asking_about(url, url)), 413)["message"]
