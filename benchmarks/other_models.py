"""Pass models that have no sparse layer through `optimize` and `diff`.

Nothing may fuse, the diff must be empty, and the outputs must be equal bit for bit. `nodes` are the
ONNX standard's test cases. `public` are downloaded from Hugging Face, and need the `models` extra.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import companionforge_rewrite as cf

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 100, (1, 24))
SENTENCE = {"input_ids": TOKENS, "attention_mask": TOKENS // TOKENS, "token_type_ids": TOKENS * 0}
MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


SPEECH = {"input_ids": TOKENS, "style": noise(1, 256) / 9, "speed": np.float32([1])}
PUBLISHED = {
    (MINILM, "onnx/model.onnx"): SENTENCE,
    (MINILM, "onnx/model_quantized.onnx"): SENTENCE,
    (KOKORO, "onnx/model.onnx"): SPEECH,
    ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"): {
        "input": TOKENS,
        "input_lengths": np.array([TOKENS.size]),
        "scales": np.float32([0, 1, 0]),
    },
}
EXPORTED = {
    "google/vit-base-patch16-224": {"pixel_values": noise(2, 3, 224, 224)},
    "openai/whisper-tiny": {
        "input_features": noise(2, 80, 3000),
        "decoder_input_ids": TOKENS.reshape(2, -1),
        "decoder_attention_mask": np.ones((2, 12), np.int64),
    },
}


def in_onnxruntime(path, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    ort.set_seed(0)
    return ort.InferenceSession(path, options, enable_fallback=False).run(None, feed)


def in_the_reference(path, feed):
    model = onnx.load(path)
    for node in model.graph.node:
        is_random = node.op_type.startswith(("Bernoulli", "Random"))
        if is_random and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    np.random.seed(0)
    return ReferenceEvaluator(model).run(None, feed)


def bits(value):
    if isinstance(value, list | tuple):
        return list(map(bits, value))
    array = np.asarray(value)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def verdict(source, feed, runners):
    """How the outputs were compared: by the first of `runners` that can run the original."""
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "optimised.onnx")
        try:
            report = cf.optimize_file(source, target)
            assert not report.changed, report
            assert (difference := cf.diff(source, target)).same, difference
            for run in runners:
                try:
                    wanted = run(source, feed)
                except Exception:
                    continue
                assert bits(run(target, feed)) == bits(wanted), "the outputs differ"
                return f"equal {run.__name__.replace('_', ' ')}"
        except Exception:
            print(f"{source}:\n{traceback.format_exc(-3)}", file=sys.stderr)
            return "FAILED"
    return "the same graph, which nothing here runs"


def node_cases(folder):
    """Each case as it is, and with constant inputs, which the analysis then evaluates."""
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases():
        graph, path = case.model.graph, folder / f"{case.name}.onnx"
        feed = {
            value.name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for value, x in zip(graph.input, case.data_sets[0][0], strict=False)
        }
        feed = {name: np.array(x) if np.isscalar(x) else x for name, x in feed.items()}
        onnx.save(case.model, path)
        yield "node cases", path, feed
        tensors = [value for value in graph.input if value.type.HasField("tensor_type")]
        if tensors and case.model.ir_version >= 4:  # before that, an initializer must be an input
            for value in tensors:
                graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
                graph.input.remove(value)
            onnx.save(case.model, path)
            yield "node cases with constant inputs", path, feed


def public_models(folder):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    class Network(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.inner, self.names = AutoModel.from_pretrained(name), list(EXPORTED[name])
            self.inner.config.use_cache = False

        def forward(self, *inputs):
            return self.inner(**dict(zip(self.names, inputs, strict=True))).last_hidden_state

    for (repository, file), feed in PUBLISHED.items():
        yield f"{repository}/{file}", hf_hub_download(repository, file), feed
    for name, feed in EXPORTED.items():
        network, inputs = Network(name).eval(), tuple(map(torch.from_numpy, feed.values()))
        exporters = {
            "script": {"dynamo": False, "dynamic_axes": {key: {0: "batch"} for key in feed}},
            "dynamo": {"dynamic_shapes": (({0: "batch"},) * len(feed),), "verbose": False},
        }
        for exporter, options in exporters.items():
            path = folder / f"{exporter}.onnx"
            torch.onnx.export(network, inputs, path, input_names=list(feed), **options)
            yield f"{name}, {exporter}", path, feed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["nodes", "public"])
    is_public = parser.parse_args().which == "public"
    runners = [in_onnxruntime] if is_public else [in_onnxruntime, in_the_reference]
    warnings.simplefilter("ignore")
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for kind, path, feed in (public_models if is_public else node_cases)(Path(scratch)):
            counts[kind, word := verdict(path, feed, runners)] += 1
            if is_public:
                nodes = len(onnx.load(path, load_external_data=False).graph.node)
                print(f"{kind}, {nodes} nodes: {word}", flush=True)
    for (kind, word), count in [] if is_public else sorted(counts.items()):
        print(f"{kind}: {count} {word}")
    return any(word == "FAILED" for _, word in counts)


if __name__ == "__main__":
    sys.exit(main())
