"""Ordinary uses of packages that import onnxruntime. Each runs in a process of its own, and returns arrays.

usage: python -m tests.clients.onnxruntime_programs PROGRAM PROVIDER FOLDER, where PROVIDER may be "real".
"""

import importlib.machinery
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps.", "The train to the coast leaves at nine."]


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", n) for n in (name, f"{name}.json")))
    with wave.open(str(folder / "speech.wav"), "wb") as file:
        voice.synthesize_wav("Hello world.", file, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    with wave.open(str(folder / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return {"format": file.getparams()[:4], "samples": samples / 2**15}


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    options = {"file_name": "onnx/model.onnx"}
    return {"embeddings": SentenceTransformer(MINILM, backend="onnx", model_kwargs=options).encode(SENTENCES)}


def optimum_encoder(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(MINILM, subfolder="onnx", file_name="model.onnx")
    tokens = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    plain = model(**tokens).last_hidden_state
    model.use_io_binding = True
    return {"plain": plain, "bound": model(**tokens).last_hidden_state}


def optimum_decoder(folder):
    """Exports a small decoder, which optimum validates with a session, and generates through an IOBinding."""
    import torch
    from optimum.exporters.onnx import main_export
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3)).save_pretrained(folder / "torch")
    main_export(str(folder / "torch"), folder / "onnx", task="text-generation-with-past")
    model = ORTModelForCausalLM.from_pretrained(folder / "onnx", use_io_binding=True)
    generated = model.generate(
        torch.tensor([[5, 9, 2]]), max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    return {"tokens": generated.sequences, "logits": torch.stack(generated.logits)}


def _optimum_generates(folder, name, kind, feeds):
    """Greedily and with beams, through an IOBinding and without, and each time as transformers does."""
    import torch
    from optimum import onnxruntime

    from tests.loops import exports

    exports.export(name, exports.random_model(name), folder)
    original = exports.random_model(name)  # the exporter changes the one that it is given
    if name == "llama":
        (folder / "first.onnx").unlink()
        (folder / f"{exports.MERGED}.onnx").unlink()
    feeds, results = {key: torch.from_numpy(array) for key, array in feeds.items()}, {}
    for is_bound in True, False:
        model = getattr(onnxruntime, kind).from_pretrained(folder, use_io_binding=is_bound)
        for beams in 1, 2:
            options = {"min_new_tokens": 20, "max_new_tokens": 20, "num_beams": beams}
            options |= {"output_logits": True, "return_dict_in_generate": True}
            # transformers 4.57 sizes T5's cache by the encoder's layers, which are fewer here.
            theirs = original.generate(**feeds, **options, use_cache=name != "t5")
            ours = model.generate(**feeds, **options)
            assert torch.equal(ours.sequences, theirs.sequences)
            results[f"logits_{is_bound}_{beams}"] = logits = torch.stack(ours.logits)
            assert torch.allclose(logits, torch.stack(theirs.logits), atol=1e-3)
    if engine := getattr(getattr(model, "decoder", model).session, "_engine", None):
        assert len(engine.session._executor.programs.segments) <= 8
    return results


def optimum_llama(folder):
    from tests.loops.exports import text

    tokens, mask = text("llama")
    feeds = {"input_ids": tokens[:, :5], "attention_mask": mask[:, :5]}
    return _optimum_generates(folder, "llama", "ORTModelForCausalLM", feeds)


def optimum_t5(folder):
    from tests.loops.exports import source

    return _optimum_generates(folder, "t5", "ORTModelForSeq2SeqLM", source("t5"))


def optimum_whisper(folder):
    from tests.loops.exports import source

    return _optimum_generates(folder, "whisper", "ORTModelForSpeechSeq2Seq", source("whisper"))


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    for name in "config", "tokenizer", "tokenizer_config", "special_tokens_map":
        files = Path(hf_hub_download(MINILM, f"{name}.json")).parent
    hf_hub_download(MINILM, "onnx/model.onnx")
    model = TextEmbedding(MINILM, cache_dir=str(folder), specific_model_path=str(files))
    return {"embeddings": list(model.embed(SENTENCES))}


def magika(folder):
    from magika import Magika

    result = Magika().identify_bytes(b"import sys\n\ndef main():\n    print(sys.argv)\n\nmain()\n" * 4)
    return {"label": list(result.output.label.encode()), "score": result.score}


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (224, 64), "white")
    ImageDraw.Draw(image).text((10, 14), "Hello 2026", "black", ImageFont.load_default(32))
    found = RapidOCR(params={"Det.limit_side_len": 64})(np.array(image))
    return {"text": list(" ".join(found.txts).encode()), "scores": found.scores, "boxes": found.boxes}


def chirp():
    time = np.arange(8192, dtype=np.float32) / 16000
    return sum(np.sin(k * (900 + 600 * time) * time) / (2 * k) for k in range(1, 12))


def silero_vad(folder):
    import torch
    from silero_vad import load_silero_vad

    return {"speech": load_silero_vad(onnx=True).audio_forward(torch.from_numpy(chirp()), 16000)}


def faster_whisper(folder):
    from faster_whisper.vad import get_vad_model

    return {"speech": get_vad_model()(chirp())}


def hide_the_real_package():
    search = importlib.machinery.PathFinder.find_spec
    importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
        None if name == "onnxruntime" else search(name, *rest)
    )


if __name__ == "__main__":
    program, provider, folder, *flags = sys.argv[1:]
    if "alone" in flags:
        hide_the_real_package()
    if provider != "real":
        import ep_cuda.ort

        ep_cuda.ort.install(provider, precision="fp32")
    results = globals()[program](Path(folder))
    state = sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"]
    assert state.__file__.endswith(".py") == (provider != "real")
    np.savez(Path(folder) / "results.npz", **results)
