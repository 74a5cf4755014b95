"""Every command in a bucket. What it must give is what the same command gives locally."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ckavg as package
from buckets import each_service, in_services
from checkpoints import assert_mean, fairseq_state, load, save, save_models
from ckavg.callbacks._averager import Averager
from ckavg.callbacks._settings import Settings
from command import BUILD, CKAVG, ckavg, codes, refused, run, snapshot, wait_until
from conformance import MODELS, as_the_others, check, read, write
from formats import FORMATS
from layouts import LAYOUTS
from merge_inputs import PAIR, SMALL, WEIGHT, tensors_in, update_of, write_model

ODD = "my run/lr=0.1 é+ü&模型%20"
each_format = pytest.mark.parametrize("form", FORMATS)


@each_format
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out", []),
        ("out.safetensors", ["--dtype", "float16", "--exclude", "bias"]),
        ("out.pt", ["--format", "torch", "--weights", "2,1,1"]),
        ("out", ["--format", "safetensors", "--max-shard-size", "1kB", "--buffer", "100kB"]),
    ],
    ids=["same", "safetensors", "torch", "shards"],
)
@each_service
def test_every_format_gives_the_local_bytes(bucket, form, name, options):
    paths = write(form)
    urls = [bucket.upload(path, f"{ODD}/{path}") for path in paths]
    options = [*as_the_others(form), *options]
    local = ckavg(*paths, *options, "-o", name)
    for inputs in (urls, [paths[0], *urls[1:]]):  # The second replaces the first.
        remote = ckavg(*inputs, *options, "-o", bucket.url(f"{ODD}/{name}"))
        assert snapshot(bucket.download(f"{ODD}/{name}")) == snapshot(name)
        assert (codes(remote), remote["tensors"]) == (codes(local), local["tensors"])
    assert bucket.unfinished_uploads() == []
    if options == as_the_others(form):
        check(read(form, "downloaded"))


@each_format
@each_service
def test_inspect_diff_and_damage(bucket, form):
    paths = write(form)
    urls = [bucket.upload(path, f"{ODD}/{path}") for path in paths]
    assert ckavg("inspect", urls[0])["tensors"] == ckavg("inspect", paths[0])["tensors"]
    assert ckavg("diff", *urls[:2]) == ckavg("diff", *paths[:2])
    refused(urls[0], "-o", urls[0], "--overwrite", kind="usage")

    largest = max([Path("in1"), *Path("in1").rglob("*")], key=lambda p: p.stat().st_size)
    url = bucket.url(f"{ODD}/{largest}")
    bucket.put(f"{ODD}/{largest}", largest.read_bytes()[:-1])
    assert url in refused(*urls, "-o", bucket.url("out"), kind="corrupt")
    assert bucket.keys("out") == []


@each_format
@each_service
def test_the_ring_keeps_a_window_and_prunes(bucket, form):
    options = ["--window", 2, "--max-checkpoints-kept", 1, "--prune-inputs", "--offset", "None"]
    for epoch, path in enumerate(write(form)):
        url = bucket.upload(path, f"{ODD}/{path}")
        remote = ckavg("ring", url, "--save-dir", bucket.url("ring"), "--epoch", epoch, *options)
        local = ckavg("ring", path, "--save-dir", "ring", "--epoch", epoch, *options)
        assert codes(remote) == codes(local)
    assert remote["output"] == bucket.url(local["output"])
    assert snapshot(bucket.download(local["output"])) == snapshot(local["output"])
    assert sorted(os.listdir(bucket.download(ODD))) == ["in1", "in2"]
    assert set(os.listdir(bucket.download("ring"))) == set(os.listdir("ring")) - {
        ".ckavg-ring.lock"
    }


@pytest.mark.parametrize("form", ["torch", "legacy", "safetensors", "distributed"])
@each_service
def test_an_output_of_many_parts(bucket, form):
    sizes = [3_000_000, 5, 0, 1_200_000, 700, 2_500_000]
    models = [{f"w{i}": torch.randn(size) for i, size in enumerate(sizes)} for _ in range(2)]
    paths = write(form, models)
    options = [*as_the_others(form), "--exclude", "w3", "--threads", 3, "--buffer", "20MB"]
    ckavg(*paths, *options, "-o", "out")
    ckavg(*map(bucket.upload, paths), *options, "-o", bucket.url("out"))
    assert snapshot(bucket.download("out")) == snapshot("out")


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["torch", "legacy", "distributed"])
@in_services("minio", "gcs")
def test_memory_does_not_follow_the_size_of_the_output(bucket, form):
    state = {"w": torch.ones(20_000_000), **{f"v{i}": torch.ones(1_000_000) for i in range(70)}}
    FORMATS[form][0](state, "in")
    command = [CKAVG, "in", "-o", bucket.url("out"), "--exclude", "v.*[13579]$", "--threads", "2"]
    measured = subprocess.check_output([BUILD / "bin/measure", *command, "--buffer", "32MiB"])
    assert int(measured.split()[1]) < 120 * 1024  # In KiB. The output has 360 MB.


@pytest.mark.parametrize("form", ["torch", "shards"])
@in_services("minio", "gcs")
def test_a_run_is_chosen_from_a_listing_of_several_pages(bucket, proxy, form):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: bucket.put(f"{ODD}/a{'b' * (i % 2)}{i}.log", b"."), range(2100)))
    for step, model in zip((8, 9, 10), MODELS):
        FORMATS[form][0](model, f"step={step}")
        bucket.upload(f"step={step}", f"{ODD}/step={step}")
    result = ckavg(bucket.url(ODD), "--last", 2, "-o", "out")
    assert [item["step"] for item in result["inputs"]] == [10, 9]
    assert_mean(read(form), [MODELS[2], MODELS[1]])
    assert sum("token" in path.lower() for _, path, _ in proxy.requests) >= 2


@each_service
def test_the_best_of_a_run(bucket, proxy):
    for epoch, loss in enumerate([5, 1, 4, 2, 3], 1):
        bucket.upload(save(f"run/checkpoint{epoch}.pt", fairseq_state(epoch, epoch, val_loss=loss)))
    result = ckavg(bucket.url("run/"), "--best", 2, "-o", "out.pt")
    assert load("out.pt")["model"]["w"].tolist() == [3, 3] and codes(result) == []
    assert len(proxy.requests) < 25
    refused(bucket.url("run"), "--last", 2, "-o", bucket.url("run/checkpoint1.pt"), kind="usage")


@each_service
def test_only_the_weights_are_fetched_and_in_few_requests(bucket, proxy):
    weights = [{f"w{i}": torch.randn(50, 200) for i in range(300)} for _ in range(3)]
    for i, model in enumerate(weights):
        moments = {n: {"exp_avg": w + 1, "step": torch.tensor(1.0)} for n, w in model.items()}
        save(f"{i}.pt", {"model": model, "optimizer": {"state": moments, "param_groups": []}})
    ckavg(*(bucket.upload(f"{i}.pt") for i in range(3)), "-o", "out.pt", "--drop-optimizer")
    assert_mean(load("out.pt")["model"], weights)
    assert sum(proxy.body_sizes) < 1.05 * 3 * 300 * 40_000 and len(proxy.requests) < 120


@in_services("minio", "gcs")
def test_small_reads_are_batched(bucket, proxy):
    """Each of these would take a request for each tensor."""
    state = {f"n{i}": torch.tensor(i) for i in range(300)} | {"w": torch.randn(100_000)}
    torch.save(state, "scalars.pt")
    with zipfile.ZipFile("scalars.pt") as old, zipfile.ZipFile("repacked.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save(state, checkpoint_id="distributed")
    for path in ("scalars.pt", "repacked.pt", "legacy.pt", "distributed"):
        url = bucket.upload(path)
        proxy.requests.clear()
        ckavg(url, "-o", f"{path}.out")
        assert len(proxy.requests) < 40, path


@each_service
def test_two_copies_are_warned_of(bucket):
    paths = save_models(*MODELS[:2])
    a, b = map(bucket.upload, paths)
    assert "same-hash" not in codes(ckavg(a, b, "-o", "out.pt"))
    assert "same-hash" in codes(ckavg(a, b, bucket.upload(paths[0], "copy.pt"), "-o", "out.pt"))
    assert "same-file" in codes(ckavg(a, b, a, "-o", "out.pt"))


@each_service
def test_what_others_put_there_is_never_lost(bucket):
    paths = write("shards")
    bucket.put("theirs/model.safetensors", b"precious")
    assert "did not write" in refused(*paths, "-o", bucket.url("theirs"), kind="usage")

    ckavg(*paths, "-o", bucket.url("out"))
    bucket.put("out/logs/notes.txt", b"added")
    bucket.put("out/pytorch_model.bin", b"weights" * 10_000)
    assert "set-aside" in codes(ckavg(*paths[:2], "-o", bucket.url("out")))
    found = snapshot(bucket.download("out"))
    assert found["logs"] == {"notes.txt": b"added"}
    assert found["pytorch_model.bin.kept-1"] == b"weights" * 10_000

    shard = "model-00001-of-00002.safetensors"
    bucket.put(f"out/{shard}", found[shard][:-1] + b"!")
    assert shard in refused(*paths, "-o", bucket.url("out"), kind="usage")
    assert snapshot(bucket.download("theirs")) == {"model.safetensors": b"precious"}


@each_service
def test_markers_of_folders_are_no_files(bucket):
    urls = [bucket.upload(path) for path in write("shards")]
    for marker in ("in0/", "in0/empty/", "out/"):
        bucket.put(marker, b"")
    ckavg(*urls, "-o", bucket.url("out"))
    bucket.delete("out/")
    check(read("shards", bucket.download("out")))


@each_service
def test_of_two_writers_one_output_stands_whole(bucket):
    paths = write("shards")
    whole = []
    for path in paths[:2]:
        ckavg(path, "-o", "local")
        whole.append(snapshot("local"))
    for _ in range(5):
        writers = [subprocess.Popen([CKAVG, p, "-q", "-o", bucket.url("out")]) for p in paths[:2]]
        assert 0 in [writer.wait() for writer in writers]
        assert snapshot(bucket.download("out")) in whole


def make_sharded_run(bucket):
    for step in (1, 2, 3):
        model = {f"w{i}": torch.randn(3000 * (i + 1)) for i in range(6)}
        writer = dcp.FileSystemWriter(f"run/step-{step}", thread_count=6)
        dcp.save({"model": model}, storage_writer=writer)
    ckavg("run", "--last", 2, "-o", "single")
    return [bucket.upload("run"), "--last", "2", "-o", bucket.url("out")]


@each_service
def test_parts(bucket):
    command = make_sharded_run(bucket)
    for index in range(3):
        refused("commit", "-o", bucket.url("out"), kind="selection")
        ckavg(*command, "--part", f"{index}/3")
    assert bucket.keys("out") == []
    ckavg("commit", "-o", bucket.url("out"))
    assert snapshot(bucket.download("out")) == snapshot("single")
    assert bucket.keys(".out") == bucket.unfinished_uploads() == []


@pytest.mark.heavy
def test_under_torchrun(bucket):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *where, "-m", "ckavg.distributed", *make_sharded_run(bucket)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    assert snapshot(bucket.download("out")) == snapshot("single")


@pytest.mark.parametrize("form", LAYOUTS)
@each_service
def test_a_run_of_each_layout_from_a_bucket_to_a_bucket(bucket, form):
    Path("run").mkdir()
    for step, model in enumerate(MODELS, 1):
        LAYOUTS[form][0](model, f"run/step-{step}")
    ckavg("run", "--last", 3, "-o", "local")
    ckavg(bucket.upload("run"), "--last", 3, "-o", bucket.url("out"))
    assert snapshot(bucket.download("out")) == snapshot("local")
    assert_mean(LAYOUTS[form][1]("downloaded"), MODELS[::-1])


def averages(bucket):
    names = [key for key in bucket.keys("out/") if "averaged" in key]
    return {
        int(Path(n).stem.split("_")[-1]): load(bucket.download(n))["model"]["w"][0] for n in names
    }


@pytest.mark.heavy
def test_watch_outlasts_an_outage_that_begins_at_any_request(bucket, proxy):
    for step in (10, 20):
        bucket.upload(save(f"run/checkpoint_1_{step}.pt", fairseq_state(step, step)))
    usual, log = proxy.answer, Path("log")
    options = ["--window", "2", "--max-checkpoints-kept", "1", "--poll", "0.01", "--idle-exit", "0"]

    def watch(save_dir):
        command = [CKAVG, "watch", bucket.url("run"), "--save-dir", bucket.url(save_dir), *options]
        proxy.requests.clear()
        with log.open("w") as stderr:
            env = {**os.environ, "CKAVG_ATTEMPTS": "1"}
            return subprocess.run(
                command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env
            )

    def answer(exchange):
        is_down = len(proxy.requests) > start and "waiting, because" not in log.read_text()
        exchange.reply(503) if is_down else usual(exchange)

    watch("undisturbed")
    # A store that is down before the run has once been read is taken for a wrong address.
    first_write = next(i for i, r in enumerate(proxy.requests) if r[0] == "PUT" and "json" in r[1])
    starts = range(first_write, len(proxy.requests) - 1)
    proxy.answer, unpruned = answer, []
    assert len(starts) > 10
    for start in starts:
        done = watch(f"out{start}")
        assert done.returncode == 0, (start, log.read_text())
        first, kept = (f"out{start}/averaged_checkpoint1_{step}.pt" for step in (10, 20))
        assert set(done.stdout.split()) == {bucket.url(first), bucket.url(kept)}
        assert load(bucket.download(kept))["model"]["w"][0] == 15
        unpruned += bucket.keys(first)
    # An outage in the two requests that publish an average leaves the pruning to the next step, as
    # a kill does.
    assert len(unpruned) <= 2


@each_service
def test_watch_follows_a_run_and_outlasts_an_outage(bucket, proxy):
    def add(step):
        bucket.upload(save(f"run/checkpoint_1_{step}.pt", fairseq_state(step, step)))

    command = ["watch", bucket.url("run"), "--save-dir", bucket.url("out"), "--window", "2"]
    add(10)
    with (
        open("log", "w") as log,
        subprocess.Popen(
            [CKAVG, *command, "--poll", "0.05", "--max-checkpoints-kept", "2"],
            stderr=log,
            env={**os.environ, "CKAVG_ATTEMPTS": "2"},
        ) as watcher,
    ):
        try:
            wait_until(lambda: bucket.keys("out/averaged"))
            assert "another ckavg" in run(*command).stderr
            usual, proxy.answer = proxy.answer, lambda exchange: exchange.reply(503)
            wait_until(lambda: "waiting, because" in Path("log").read_text())
            add(20)
            add(40)
            proxy.answer = usual
            kept = [f"out/averaged_checkpoint1_{step}.pt" for step in (20, 40)]
            wait_until(lambda: bucket.keys("out/averaged") == kept)
        finally:
            watcher.kill()
    assert averages(bucket) == {20: 15, 40: 30}
    add(50)
    ckavg(*command, "--poll", "0.05", "--idle-exit", 0)  # The killed one's lease does not hold.
    assert averages(bucket) == {20: 15, 40: 30, 50: 45}


@each_service
def test_rings_that_overlap_lose_no_step(bucket):
    urls = [bucket.upload(save(f"{step}.pt", fairseq_state(step, step))) for step in range(1, 5)]

    def ring(step):
        options = ["--window", 9, "--epoch", 1, "--offset", step]
        return ckavg("ring", urls[step - 1], "--save-dir", bucket.url("out"), *options)

    ring(1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ring, [2, 2, 2]))
    ring(3)
    ring(4)
    assert averages(bucket) == {1: 1, 2: 1.5, 3: 2, 4: 2.5}


def test_a_callback_saves_its_averages_in_a_bucket(bucket):
    """Through what both callbacks share, since the trainers' environment has no MinIO."""
    averager = Averager(Settings(bucket.url("out"), 2, None, None, "newest", False, {}))
    averager.begin(Path("run"), "run", None, 0, 0)
    for step in (1, 2, 3):
        checkpoint = Path(save(f"run/{step}.pt", fairseq_state(step, step)))
        averager.add(str(checkpoint), 1, step)
        checkpoint.unlink()
    assert [saved.result.warnings for saved in averager.finish()] == [[]] * 3
    assert averages(bucket) == {1: 1, 2: 1.5, 3: 2.5}


@each_service
def test_the_python_package(bucket):
    for epoch, value in enumerate([9, -4, 2], 1):
        bucket.upload(save(f"run/checkpoint{epoch}.pt", fairseq_state(value, epoch)))
    package.average(Path(bucket.url("run")), Path(bucket.url("out.pt")), last=2, buffer="8MB")
    assert load(bucket.download("out.pt"))["model"]["w"].tolist() == [-1, -1]
    state = package.average_checkpoints([bucket.url(f"run/checkpoint{i}.pt") for i in (1, 3)])
    assert state["model"]["w"].tolist() == [5.5, 5.5]

    def search():
        options = {"minimize": True, "scorer_name": "size"}
        return package.search(
            bucket.url("run"),
            bucket.url("best/out.pt"),
            score=lambda path: load(path)["model"]["w"][0].abs(),
            **options,
        )

    assert search().score == 1 and all(trial.cached for trial in search().trials)
    assert load(bucket.download("best/out.pt"))["model"]["w"].tolist() == [-1, -1]
    with pytest.raises(package.CkavgError) as raised:
        package.average(bucket.url("none.pt"), "out.pt")
    assert (raised.value.kind, raised.value.cause) == ("io", "missing")


@pytest.mark.parametrize("form", ["shards", "distributed"])
@each_service
def test_watch_on_folders_gives_the_local_bytes(bucket, form):
    for step, model in zip((10, 20, 30), MODELS):
        FORMATS[form][0](model, f"run/step-{step}")
    options = ["--window", 2, "--max-checkpoints-kept", 2, "--poll", 0.05, "--idle-exit", 0]
    ckavg("watch", "run", "--save-dir", "out", *options)
    ckavg("watch", bucket.upload("run"), "--save-dir", bucket.url("out"), *options)
    local, remote = (
        {name: files for name, files in snapshot(folder).items() if name.startswith("averaged")}
        for folder in ("out", bucket.download("out"))
    )
    assert remote == local and len(local) == 2


@each_service
@pytest.mark.parametrize("method", ["mean", "slerp", "dare-ties"])
def test_a_merge_gives_the_local_bytes(bucket, proxy, method):
    base = {"layers.0.fc.weight": torch.randn(900, 700), "norm.weight": torch.ones(700)}
    FORMATS["shards"][0](base, "base")
    save(
        "tuned.pt", {name: tensor + 0.1 * torch.randn_like(tensor) for name, tensor in base.items()}
    )
    factors = {"down.weight": torch.randn(4, 700), "up.weight": torch.randn(900, 4)}
    save("lora.pt", {f"lora_unet_layers_0_fc.lora_{name}": t for name, t in factors.items()})
    options = ["--method", method, *(["--density", 0.5] if "dare" in method else [])]
    ckavg("tuned.pt", "lora.pt", "--base", "base", *options, "-o", "out")
    *inputs, remote_base = map(bucket.upload, ("tuned.pt", "lora.pt", "base"))
    proxy.requests.clear()
    ckavg(*inputs, "--base", remote_base, *options, "-o", bucket.url("out"))
    assert len(proxy.requests) < 100
    assert snapshot(bucket.download("out")) == snapshot("out")


@each_service
@pytest.mark.parametrize("name", ["lora", "lora/pytorch_lora_weights.safetensors"])
def test_the_scale_of_a_diffusers_adapter_is_read_from_its_metadata(bucket, name):
    write_model("base", SMALL)
    Path("lora").mkdir()
    settings = {"lora_adapter_metadata": '{"r": 2, "lora_alpha": 6}'}
    save_file(PAIR, "lora/pytorch_lora_weights.safetensors", settings)
    ckavg(bucket.upload(name), "--base", bucket.upload("base"), "-o", bucket.url("out"), "--strict")
    expected = {**SMALL, WEIGHT: SMALL[WEIGHT] + update_of(PAIR, 3)}
    torch.testing.assert_close(tensors_in(bucket.download("out")), expected)
