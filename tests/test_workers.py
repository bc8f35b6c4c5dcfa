"""One scrape covers every worker of a server, exactly, with only the one import."""

import os
import signal
import socket
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from llmtrace.testing import Reply
from tests.serving import get, samples, total, try_get
from tests.support import eventually, free_port

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="workers share only on Unix")

APP = """
import llmtrace.auto
import os
from calls import call

if os.environ.get("CALLS_AT_IMPORT"):
    call(3)

def answer(path):
    if path == "/metrics":
        from prometheus_client import generate_latest
        return generate_latest()
    call()
    return str(os.getpid()).encode()

def wsgi(environ, start_response):
    body = answer(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [body]

async def asgi(scope, receive, send):
    body = answer(scope["path"])
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})
"""
MULTIPROCESS_APP = """
import llmtrace.auto
from prometheus_client import REGISTRY, CollectorRegistry, Counter, generate_latest, multiprocess
from calls import call

HITS = Counter("hits", "The application's own.", registry=None)
multiprocess.MultiProcessCollector(REGISTRY)

def wsgi(environ, start_response):
    start_response("200 OK", [])
    if environ["PATH_INFO"] == "/default":
        return [generate_latest()]
    if environ["PATH_INFO"] == "/fresh":
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return [generate_latest(registry)]
    call()
    HITS.inc()
    return [b"done"]
"""


@pytest.fixture
def lab(lab):
    lab.write("app.py", APP)
    return lab


def serve(lab, server, *options, **variables):
    """Start gunicorn or uvicorn, and give it a `.get(path)`."""
    pytest.importorskip(server)
    port = free_port()
    if server == "gunicorn":
        options = ("app:wsgi", "--bind", f"127.0.0.1:{port}", "--timeout", 120, *options)
        variables |= {"HOME": str(lab.path), "XDG_RUNTIME_DIR": str(lab.path)}
    else:
        # The master may wait this long before it replaces a worker that has left.
        quiet = ("--lifespan", "off", "--no-access-log", "--timeout-worker-healthcheck", 10)
        options = ("app:asgi", "--host", "127.0.0.1", "--port", port, *quiet, *options)
    process = lab.start("-m", server, *options, **variables)

    def answer(path):
        assert process.poll() is None, lab.log
        return try_get(port, path)

    process.get = lambda path: eventually(lambda: answer(path), timeout=120)
    return process


def make_calls(server, count):
    """The ids of the workers that answered."""
    with ThreadPoolExecutor(4) as pool:
        return set(pool.map(server.get, ["/call"] * count))


@contextmanager
def scraping(lab):
    """Scrape all the while, and require that no counter ever falls or runs ahead of the truth."""
    seen, stop = [], threading.Event()

    def scrape():
        while not stop.wait(0.2):
            if text := try_get(lab.port):
                made = lab.provider.request_count
                seen.append((total(text), total(text, "llmtrace_duration_seconds_sum"), made))

    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(scrape)
        try:
            yield
            eventually(lambda: len(seen) > 1 or scraper.done(), timeout=60)
        finally:
            stop.set()
        scraper.result()
    counts, sums, _ = map(list, zip(*seen, strict=True))
    assert counts == sorted(counts)
    assert sums == sorted(sums)
    assert all(count <= made for count, _, made in seen)


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("gunicorn", ["--max-requests", 8]),
        ("gunicorn", ["--max-requests", 8, "--preload"]),
        ("uvicorn", ["--limit-max-requests", 8]),
    ],
    ids=["gunicorn", "gunicorn-preloaded", "uvicorn"],
)
def test_four_recycled_workers_are_counted_exactly(lab, server, options):
    process = serve(lab, server, "--workers", 4, *options)
    workers = set()
    with scraping(lab):
        while len(workers) < 6:  # Two at least have been replaced.
            workers |= make_calls(process, 8)
    text, made = lab.scrape(), lab.provider.request_count
    assert total(text) == total(text, "llmtrace_first_token_seconds_count") == made >= 16
    assert total(process.get("/metrics")) == made
    assert f"<b>{made}</b> calls" in lab.scrape("/")
    # Dead workers leave no file each: at most the master and four workers have one.
    eventually(lambda: lab.scrape() and sum(f.suffix == ".record" for f in lab.files) <= 5)
    assert "cannot serve" not in lab.log


@pytest.mark.parametrize("before", ["", "import llmtrace.auto"], ids=["patch first", "patch later"])
def test_a_preloaded_gevent_server_is_scraped(lab, before):
    pytest.importorskip("gevent")
    # trio, which httpx loads if it is installed, cannot be imported under gevent.
    patch = "import sys, gevent.monkey; gevent.monkey.patch_all(); sys.modules['trio'] = None"
    lab.write("app.py", f"{before}\n{patch}\n{APP}")
    make_calls(serve(lab, "gunicorn", "--workers", 2, "--preload", "-k", "gevent"), 4)
    assert total(lab.scrape()) == 4


def test_calls_made_before_the_fork_count_once(lab):
    server = serve(lab, "gunicorn", "--workers", 3, "--preload", CALLS_AT_IMPORT="1")
    make_calls(server, 6)
    text = lab.scrape()
    assert total(text) == 9
    assert total(text, "llmtrace_info") == 1


def test_a_killed_worker_loses_no_count_and_keeps_no_gauge(lab):
    server = serve(lab, "gunicorn", "--workers", 1)
    [worker] = make_calls(server, 5)
    lab.provider.script(Reply(fault="stall"), Reply())
    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(server.get, "/call")
        eventually(lambda: total(lab.scrape(), "llmtrace_in_flight") == 1)
        os.kill(int(worker), signal.SIGKILL)
        assert repeated.result() != worker
    text = lab.scrape()
    assert (total(text), total(text, "llmtrace_in_flight")) == (6, 0)


def test_a_fresh_server_starts_from_zero_and_clears_away_the_old_one(lab):
    first = serve(lab, "gunicorn", "--workers", 2)
    make_calls(first, 4)
    [old] = lab.temporary.glob("llmtrace-*")
    first.terminate()
    first.wait()
    make_calls(serve(lab, "gunicorn", "--workers", 2), 1)
    assert total(lab.scrape()) == 1
    assert not old.exists()


def test_the_page_shows_another_workers_call_and_what_it_waits_for(lab):
    lab.provider.script(Reply(fault="stall"))
    lab.puppet().do("os.fork() or call(model='stuck')")
    assert eventually(lambda: 'wait">first token' in lab.scrape("/"), timeout=30)
    assert "stuck" in lab.scrape("/")
    assert total(lab.scrape(), "llmtrace_in_flight") == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_forked_child_takes_the_port_when_its_holder_ends(lab, ending):
    parent = lab.puppet("import time")
    parent.do("call(2)")
    parent.do("os.fork() or time.sleep(300)")
    assert total(lab.scrape()) == 2
    parent.send_signal(ending)
    parent.wait()
    assert total(lab.scrape()) == 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("imported", ["in the main module", "in the task"])
def test_a_pool_that_is_terminated_at_once_loses_nothing(lab, method, imported):
    lab.write(
        "pool.py",
        f"""
        {"import llmtrace.auto" if imported == "in the main module" else ""}
        import multiprocessing

        def task(times):
            import llmtrace.auto
            from calls import call
            call(times)

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(task, [1, 2, 3])
            task(1)
            from prometheus_client import generate_latest
            print(generate_latest().decode())
        """,
    )
    assert total(lab.run("pool.py", LLMTRACE_LISTEN="off").stdout) == 7
    assert list(lab.temporary.glob("llmtrace-*")) == []


def test_a_workers_own_children_belong_to_the_server(lab):
    lab.write("task.py", "import llmtrace.auto\nfrom calls import call\ndef run(): call(2)")
    lab.write(
        "app.py",
        """
        import multiprocessing, task

        def wsgi(environ, start_response):
            child = multiprocessing.get_context("spawn").Process(target=task.run)
            child.start()
            child.join()
            start_response("200 OK", [])
            return [b"done"]
        """,
    )
    serve(lab, "gunicorn").get("/")
    assert total(lab.scrape()) == 2


def test_a_label_keeps_100_values_over_all_workers_and_none_moves(lab):
    parent = lab.puppet()
    in_child = (
        "os.waitpid(os.fork() or ([call(model=f'{}{{n}}') for n in range(70)], os._exit(0)), 0)"
    )
    parent.do(in_child.format("z"))
    before = {sample.labels["model"] for sample in samples(lab.scrape(), "llmtrace_calls_total")}
    parent.do("[call(model=f'a{n}') for n in range(70)]")
    after = samples(lab.scrape(), "llmtrace_calls_total")
    counts = {sample.labels["model"]: sample.value for sample in after}
    assert counts.pop("other") == 40
    assert (len(before), len(counts), sum(counts.values())) == (70, 100, 100)
    assert before <= counts.keys()


def test_a_dead_workers_exemplars_and_requests_are_kept(lab):
    parent = lab.puppet()
    lab.provider.script(Reply(), Reply(status=500))
    parent.do("os.waitpid(os.fork() or (call(2, 'gone'), sys.exit()), 0)")
    assert b'# {trace_id="' in get(lab.port, Accept="application/openmetrics-text").body
    assert 'id="flagged"' in lab.scrape("/")


def test_an_application_in_multiprocess_mode_gets_our_metrics_once(lab):
    lab.write("app.py", MULTIPROCESS_APP)
    server = serve(lab, "gunicorn", "--workers", 2, "--max-requests", 5, **multiprocess_mode(lab))
    make_calls(server, 12)
    for path in ("/fresh", "/default"):
        text = server.get(path)
        assert total(text) == 12
        assert text.count("# TYPE llmtrace_calls_total") == 1
    assert total(server.get("/fresh"), "hits_total") == 12
    assert total(lab.scrape()) == 12


def test_instrument_alone_covers_all_workers_in_multiprocess_mode(lab):
    source = MULTIPROCESS_APP.replace("import llmtrace.auto", "")
    lab.write("app.py", source + "\nimport llmtrace\nllmtrace.instrument()\n")
    server = serve(lab, "gunicorn", "--workers", 2, "--max-requests", 3, **multiprocess_mode(lab))
    make_calls(server, 7)
    assert total(server.get("/fresh")) == total(server.get("/default")) == 7
    assert try_get(lab.port) is None


def multiprocess_mode(lab):
    (lab.path / "prom").mkdir()
    return {"PROMETHEUS_MULTIPROC_DIR": str(lab.path / "prom")}


def test_an_unrelated_application_is_not_mixed_in_and_gets_the_port_later(lab):
    first, second = lab.puppet(), lab.puppet()
    first.do("call(2)")
    second.do("call(5)")
    assert total(lab.scrape()) == 2
    first.stdin.close()
    first.wait()
    assert total(lab.scrape()) == 5
    assert lab.log.count("cannot serve /metrics") == 1


def test_a_port_in_use_is_logged_once_for_all_workers(lab):
    with socket.create_server(("127.0.0.1", lab.port)):
        server = serve(lab, "gunicorn", "--workers", 2, "--max-requests", 3)
        make_calls(server, 8)
        eventually(lambda: "cannot serve /metrics" in lab.log)
        assert total(server.get("/metrics")) == 8
    assert total(lab.scrape()) == 8
    assert lab.log.count("cannot serve /metrics") == 1


def test_an_unrelated_application_leaves_the_port_alone_between_two_workers(lab):
    server = serve(lab, "gunicorn", "--workers", 1)
    [worker] = make_calls(server, 2)
    lab.scrape()
    lab.puppet().do("call(5)")
    server.send_signal(signal.SIGSTOP)
    os.kill(int(worker), signal.SIGKILL)
    time.sleep(1)  # Four of the other application's tries.
    server.send_signal(signal.SIGCONT)
    assert total(lab.scrape()) == 2


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can change user")
def test_a_worker_that_gives_up_root_is_still_counted(lab):
    parent = lab.puppet()
    parent.do("call()")
    parent.do("os.waitpid(os.fork() or (os.setuid(65534), call(2, 'new'), os._exit(0)), 0)")
    assert total(lab.scrape()) == 3


def test_files_are_private_and_go_with_the_program(lab):
    program = lab.puppet("import os; os.umask(0)")
    program.do("os.waitpid(os.fork() or (call(), os._exit(0)), 0)")
    lab.scrape()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in lab.files}
    assert (modes, stat.S_IMODE(lab.files[0].parent.stat().st_mode)) == ({0o600}, 0o700)
    program.stdin.close()
    program.wait()
    assert list(lab.temporary.iterdir()) == []


def test_an_exit_handler_still_sees_every_worker(lab):
    script = """if True:
        import atexit, os, prometheus_client
        atexit.register(lambda: print(prometheus_client.generate_latest().decode()))
        import llmtrace.auto
        from calls import call
        os.waitpid(os.fork() or (call(2), os._exit(0)), 0)
        call()
    """
    assert total(lab.run("-c", script).stdout) == 3


def test_a_directory_that_others_can_write_is_not_used(lab):
    (lab.path / "open").mkdir()
    (lab.path / "open").chmod(0o777)
    lab.puppet(_LLMTRACE_RUN_DIRECTORY=str(lab.path / "open")).do("call()")
    assert total(lab.scrape()) == 1
    assert list((lab.path / "open").iterdir()) == []
    assert lab.log.count("this process only") == 1


def test_sharing_resumes_after_something_empties_the_temporary_directory(lab):
    parent = lab.puppet("import shutil, time")
    parent.do("os.fork() or (call(2), time.sleep(300))")
    eventually(lambda: total(lab.scrape()) == 2)
    parent.do(f"shutil.rmtree({str(lab.files[0].parent)!r})")
    assert eventually(lambda: total(lab.scrape()) == 2, timeout=60)


def test_with_nowhere_to_write_one_process_is_served(lab):
    no_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    lab.puppet(no_files, PYTHONDONTWRITEBYTECODE="1").do("call(2)")
    assert total(lab.scrape()) == 2
    assert lab.log.count("this process only") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_an_unwritable_temporary_directory_hurts_nothing(lab):
    program = lab.puppet(TMPDIR=str(lab.path / "missing"), PYTHONWARNINGS="ignore")
    program.do("os.waitpid(os.fork() or (call(2), os._exit(0)), 0)")
    assert total(lab.scrape()) == 2
    program.stdin.close()
    assert (program.wait(), lab.log) == (0, "")


def test_without_fcntl_one_process_is_served(lab):
    lab.puppet("import sys; sys.modules['fcntl'] = None").do("call(2)")
    assert total(lab.scrape()) == 2
    assert (lab.files, lab.log) == ([], "")
