"""Times libraries that are built on ONNX Runtime, stock and with `tensmith.ort.enable()`.

    pip install fastembed optimum-onnx rapidocr piper-tts skl2onnx
    python benches/ort_libraries.py [LIBRARY ...]

Each side has a process of its own, and the sides take turns. The results of the two are compared.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The quick brown fox jumps over a lazy dog, while tensor programs compile into fused kernels."
WORDS = SENTENCE.split()
BATCH = 16

#: Does one round of work, and gives its results as numbers.
Work = Callable[[], np.ndarray]


def texts() -> list[str]:
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(5, 60))) for _ in range(4 * BATCH)]


def minilm() -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"]))


def with_fastembed(_scratch: Path) -> Callable[[], Work]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    folder, documents = minilm(), texts()

    def load() -> Work:
        model = TextEmbedding(MINILM, specific_model_path=folder)
        return lambda: np.stack(list(model.embed(documents, batch_size=BATCH)))

    return load


def with_optimum(_scratch: Path) -> Callable[[], Work]:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder, documents = minilm(), texts()
    tokenize = AutoTokenizer.from_pretrained(folder)
    starts = range(0, len(documents), BATCH)
    batches = [tokenize(documents[at : at + BATCH], padding=True, return_tensors="pt") for at in starts]

    def load() -> Work:
        model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", file_name="model.onnx")
        return lambda: np.concatenate([model(**batch).last_hidden_state[:, 0].numpy() for batch in batches])

    return load


def with_rapidocr(_scratch: Path) -> Callable[[], Work]:
    import cv2
    from rapidocr import RapidOCR

    pages, lines = [np.full((*size, 3), 255, np.uint8) for size in ((480, 800), (640, 960))], iter(texts())
    for page in pages:
        for top in range(60, 480, 70):
            cv2.putText(page, next(lines)[:34], (20, top), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (0, 0, 0), 2)

    def numbers(result: Any) -> list[float]:
        return [*map(ord, "".join(result.txts)), *result.scores, *result.boxes.flat]

    def load() -> Work:
        read = RapidOCR(params={"Global.log_level": "error"})
        return lambda: np.concatenate([numbers(read(page)) for page in pages])

    return load


def with_piper(_scratch: Path) -> Callable[[], Work]:
    from huggingface_hub import snapshot_download
    from piper import PiperVoice, SynthesisConfig

    path = Path(snapshot_download("rhasspy/piper-voices", allow_patterns=f"{VOICE}*"), VOICE)
    text, no_noise = f"{SENTENCE} Hello.", SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def load() -> Work:
        voice = PiperVoice.load(path)
        return lambda: np.concatenate([part.audio_float_array for part in voice.synthesize(text, no_noise)])

    return load


def with_sklearn(scratch: Path) -> Callable[[], Work]:
    import onnxruntime
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    random, path = np.random.default_rng(0), scratch / "pipeline.onnx"
    rows = random.standard_normal((2000, 32), np.float32)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier((512, 512), max_iter=2, random_state=0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pipeline.fit(rows[:200], random.choice(["a", "b", "c"], 200))
    path.write_bytes(to_onnx(pipeline, rows[:1]).SerializeToString())

    def load() -> Work:
        run = onnxruntime.InferenceSession(path).run
        return lambda: np.array([list(odds.values()) for odds in run(None, {"X": rows})[1]])

    return load


LIBRARIES = {
    "fastembed": with_fastembed,
    "optimum": with_optimum,
    "rapidocr": with_rapidocr,
    "piper": with_piper,
    "sklearn": with_sklearn,
}


@dataclass
class Measurement:
    results: np.ndarray
    #: From loading the model to its first results.
    first_seconds: float
    warm_seconds: float
    processor_seconds: float
    peak_mebibytes: float


def measure(library: str, is_enabled: bool, runs: int) -> Measurement:
    if is_enabled:
        import tensmith.ort

        tensmith.ort.enable()
    with tempfile.TemporaryDirectory() as scratch:
        load = LIBRARIES[library](Path(scratch))
        start = time.perf_counter()
        work = load()
        results = work()
        first_seconds = time.perf_counter() - start
    times, processor_start = [], time.process_time()
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    processor_seconds = (time.process_time() - processor_start) / runs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Measurement(results, first_seconds, statistics.median(times), processor_seconds, peak)


def in_new_process(library: str, is_enabled: bool, runs: int) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, library, is_enabled, runs).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES), help=", ".join(LIBRARIES))
    parser.add_argument("--rounds", type=int, default=3, help="processes for each side; the best counts")
    parser.add_argument("--runs", type=int, default=5, help="warm runs in each; the median counts")
    arguments = parser.parse_args()
    print("Each cell has the stock runtime, then tensmith.\n")
    print("| Library | Warm, ms | Gain | Processor, ms | First result, s | Peak, MiB | Greatest difference |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for library in arguments.libraries:
        rounds = [
            [in_new_process(library, is_enabled, arguments.runs) for is_enabled in (False, True)]
            for _ in range(arguments.rounds)
        ]
        stock, ours = (min(side, key=lambda each: each.warm_seconds) for side in zip(*rounds, strict=True))
        is_alike = stock.results.shape == ours.results.shape
        print(
            f"| {library} | {stock.warm_seconds * 1e3:.0f}, {ours.warm_seconds * 1e3:.0f} "
            f"| {stock.warm_seconds / ours.warm_seconds:.2f}× "
            f"| {stock.processor_seconds * 1e3:.0f}, {ours.processor_seconds * 1e3:.0f} "
            f"| {stock.first_seconds:.1f}, {ours.first_seconds:.1f} "
            f"| {stock.peak_mebibytes:.0f}, {ours.peak_mebibytes:.0f} "
            f"| {np.abs(stock.results - ours.results).max() if is_alike else np.inf:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
