"""Transcribe up to 30 seconds of each sound file with onnxruntime-genai. Several files run as one batch.

onnx-fuser fuse hf:openai/whisper-tiny speech/ --fast --genai
python examples/transcribe_with_genai.py speech/ speech.wav --beams 4
"""

import argparse

import onnxruntime_genai as og

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("sounds", nargs="+")
parser.add_argument("--beams", type=int, default=1)
parser.add_argument("--task", default="<|en|><|transcribe|>", help="empty for an English-only model")
given = parser.parse_args()

model = og.Model(given.folder)
processor = model.create_multimodal_processor()
prompts = [f"<|startoftranscript|>{given.task}<|notimestamps|>"] * len(given.sounds)
inputs = processor(prompts, audios=og.Audios.open(*given.sounds))

params = og.GeneratorParams(model)
# genai reorders the beams' caches only where it does not share them.
params.set_search_options(
    batch_size=len(prompts), num_beams=given.beams, past_present_share_buffer=given.beams == 1
)
generator = og.Generator(model, params)
generator.set_inputs(inputs)
while not generator.is_done():
    generator.generate_next_token()

for row in range(len(prompts)):
    print(processor.decode(generator.get_sequence(row)).strip())
