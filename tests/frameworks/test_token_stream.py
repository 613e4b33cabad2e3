import textwrap

import pytest

TEXTS = """
import numpy as np, pickle
from torch.utils.data import DataLoader
# The default before Python 3.14. Any other method runs this script again, which has no guard.
torch.multiprocessing.set_start_method("fork", force=True)
def make_texts(count=40):
    # Every token is different, and says where it came from.
    sizes = np.random.default_rng(0).choice([0, 1, 2, 9, 30], count)
    return np.split(np.arange(sizes.sum(), dtype=np.uint16), np.cumsum(sizes)[:-1])
def listed(batches):
    return [(x.tolist(), y.tolist()) for x, y in batches]
def epoch(number, texts=None):
    stream = elbowroom.TokenStream(make_texts() if texts is None else texts, 5, 3, seed=7)
    stream.set_epoch(number)
    return listed(stream)
"""


@pytest.fixture
def run(shell):
    return lambda code, **options: shell.python(TEXTS + textwrap.dedent(code), **options)


def test_batches_are_windows_of_the_joined_texts(run):
    run("""
        texts = [np.array([65535, 1, 2], np.uint16), [], torch.tensor([3], dtype=torch.uint16), [4, 5, 6, 7],
                 torch.arange(8, 15, dtype=torch.int16)]
        stream = elbowroom.TokenStream(iter(texts), 3, 2, shuffle=False)
        assert len(stream) == 2 and repr(stream) == "TokenStream(5 texts, 2 batches of 2 × 3)"
        assert listed(stream) == listed(stream) == [
            ([[65535, 1, 2], [6, 7, 8]], [[1, 2, 3], [7, 8, 9]]),
            ([[3, 4, 5], [9, 10, 11]], [[4, 5, 6], [10, 11, 12]]),
        ]
        x, y = next(iter(stream))
        assert x.dtype == y.dtype == torch.int64 and x.is_contiguous() and y.is_contiguous()
        y.fill_(-100)
        assert x.min() == 1
    """)


def test_each_pass_reshuffles_whole_texts_and_rows_run_on(run):
    run("""
        texts = make_texts()
        stream = elbowroom.TokenStream(texts, 5, 3, seed=7)
        passes = [listed(stream) for _ in range(3)]
        assert passes == [epoch(0), epoch(1), epoch(2)] and passes[0] != passes[1] != passes[2]
        assert listed(elbowroom.TokenStream(texts, 5, 3, seed=8)) not in passes
        firsts, lasts = ({int(text[at]) for text in texts if len(text)} for at in (0, -1))
        for batches in passes:
            x, y = (np.concatenate(part, 1).ravel().tolist() for part in zip(*batches))
            assert x[1:] == y[:-1] and len(set(x)) == len(x) == (sum(map(len, texts)) - 1) // 15 * 15
            assert all(b == a + 1 or (a in lasts and b in firsts) for a, b in zip(x, y))
        twin = pickle.loads(pickle.dumps(stream))
        assert listed(twin) == listed(stream) == epoch(3)
    """)


@pytest.mark.parametrize("workers, persistent", [(0, False), (1, False), (3, False), (2, True)])
def test_workers_change_nothing(run, workers, persistent):
    run(f"""
        stream = elbowroom.TokenStream(make_texts(), 5, 3, seed=7)
        loader = DataLoader(stream, batch_size=None, num_workers={workers}, persistent_workers={persistent})
        assert len(loader) == len(epoch(0))
        for number in range(2):
            torch.manual_seed(0)  # So the workers' seeds repeat.
            assert listed(loader) == epoch(number)
        next(iter(loader))
        assert listed(loader) == epoch(3)
        for _ in range(2):
            stream.set_epoch(9)
            assert listed(loader) == epoch(9)
        assert listed(loader) == epoch(10) and listed(stream) == epoch(11)
    """)


def test_forked_ranks_count_their_own_epochs(run):
    run("""
        import multiprocessing
        stream = elbowroom.TokenStream(make_texts(), 5, 3, seed=7)
        stream.set_epoch(4)
        def rank():
            loader = DataLoader(stream, batch_size=None, num_workers=1)
            assert [listed(loader), listed(loader)] == [epoch(4), epoch(5)]
        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=rank)
            process.start()
            process.join()
            assert process.exitcode == 0
        assert listed(stream) == epoch(4)
    """)


def test_spawned_workers_map_the_same_file(run):
    run("""
        if __name__ == "__main__":
            plain = make_texts()
            np.save("tokens.npy", np.concatenate(plain))
            texts = np.split(np.load("tokens.npy", mmap_mode="r"), np.cumsum(list(map(len, plain)))[:-1])
            stream = elbowroom.TokenStream(texts, 5, 3, seed=7)
            loader = DataLoader(stream, None, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
            assert [listed(loader), listed(loader)] == [epoch(0), epoch(1)]
            stream.set_epoch(6)
            assert listed(loader) == epoch(6)
    """)


def test_pickling_refers_to_mapped_tokens_and_copies_only_what_has_no_file(run):
    run("""
        np.random.default_rng(0).integers(2**15, size=2**20, dtype=np.int16).tofile("tokens")
        def pickled(texts):
            stream = elbowroom.TokenStream(texts, 4096, 8)
            data = pickle.dumps(stream)
            assert all(torch.equal(a[0], b[0]) for a, b in zip(pickle.loads(data), stream, strict=True))
            return len(data)
        mapped = np.memmap("tokens", np.int16, "r+", offset=10_002)
        tensor = torch.from_file("tokens", shared=True, size=2**20, dtype=torch.int16)
        assert pickled([mapped[77:], np.asarray(mapped)[9000:5:-3], tensor[5:], [1, 2], mapped[:0]]) < 2000
        assert pickled(mapped[: 10**6].reshape(10, -1)) < 2000
        private = np.memmap("tokens", np.int16, "c")
        private[:] = 3
        assert pickled([private]) > 2 * MiB
        os.remove("tokens")
        assert pickled([mapped]) > MiB
    """)


def test_a_worker_refuses_a_file_that_was_replaced(run):
    run("""
        from unittest import mock
        from elbowroom._tokens.mapped_texts import portable
        for name in ("tokens", "newer"):
            np.arange(100, dtype=np.uint16).tofile(name)
        texts = [np.memmap("tokens", np.uint16, "r")]
        with mock.patch("multiprocessing.context.get_spawning_popen"):
            sent = pickle.dumps(portable(texts))
        saved = pickle.dumps(portable(texts))
        os.replace("newer", "tokens")
        assert pickle.loads(saved)[0][7] == 7
        with pytest.raises(RuntimeError, match="tokens was replaced"):
            pickle.loads(sent)[0]
    """)


def test_the_index_is_small_beside_short_texts(run):
    run("""
        def resident():
            with open("/proc/self/status") as file:
                return next(int(line.split()[1]) << 10 for line in file if line.startswith("RssAnon"))
        next(iter(elbowroom.TokenStream(make_texts(), 5, 3)))
        texts = [np.ones(50, np.uint16)] * 400_000
        before = resident()
        batches = iter(elbowroom.TokenStream(texts, 128, 8))
        assert next(batches)[0].sum() == 1024
        assert resident() - before < 0.05 * 400_000 * 100
    """)


def test_bad_input_names_the_cause(run):
    run("""
        good = np.arange(100)
        for error, text, arguments in [
            (ValueError, "have 8 tokens.*needs 9", ([good[:8]], 4, 2)),
            (ValueError, "have 0 tokens", ([], 4, 2)),
            (ValueError, "length must be at least 1", ([good], 0, 2)),
            (TypeError, "batch_size must be an integer", ([good], 4, 2.0)),
            (TypeError, r"pass \\[tokens\\]", (good, 4, 2)),
            (TypeError, "not a str", ("corpus.bin", 4, 2)),
            (TypeError, "Tokenize", (["some words"], 4, 2)),
            (TypeError, r"texts\\[1\\] holds float64", ([good, good / 2], 4, 2)),
            (TypeError, "holds torch.float32", ([torch.ones(50)], 4, 2)),
            (ValueError, "2 dimensions", ([good.reshape(10, 10)], 4, 2)),
            (ValueError, "is on meta", ([torch.ones(50, dtype=torch.long, device="meta")], 4, 2)),
        ]:
            with pytest.raises(error, match=text):
                elbowroom.TokenStream(*arguments)
        with pytest.raises(TypeError, match="holds float64"):
            list(elbowroom.TokenStream([[1, 2.5, 3]], 2, 1))
        stream = elbowroom.TokenStream(texts := [good], 4, 2)
        texts[0] = good[:3]
        with pytest.raises(RuntimeError, match="has shrunk"):
            list(stream)
        texts[0] = np.tile(good, 2)
        with pytest.raises(RuntimeError, match="has grown"):
            list(stream)
        texts[:] = good, good
        with pytest.raises(RuntimeError, match="now there are 2"):
            list(stream)
    """)
