"""Converts files with docling's VLM pipeline and its preset for granite-docling. It runs in docling's own Python.

Prints the seconds that each file took, after the imports and the model's loading.
"""

import argparse
import json
import os
import time
from pathlib import Path

from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.settings import settings
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, VlmEngineType
from docling.document_converter import DocumentConverter, ImageFormatOption, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--server", help="by default the model runs in this process, in transformers")
    parser.add_argument("--at-once", type=int, default=settings.perf.page_batch_size)
    arguments = parser.parse_args()

    engine = None
    if arguments.server:
        url = f"{arguments.server}/v1/chat/completions"
        engine = ApiVlmEngineOptions(engine_type=VlmEngineType.API, url=url, concurrency=arguments.at_once, timeout=900)
    settings.perf.page_batch_size = arguments.at_once
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    model.model_spec.max_new_tokens = arguments.max_tokens
    threads = AcceleratorOptions(num_threads=len(os.sched_getaffinity(0)))
    options = VlmPipelineOptions(vlm_options=model, enable_remote_services=True, accelerator_options=threads)
    pipeline = {"pipeline_cls": VlmPipeline, "pipeline_options": options}
    formats = {InputFormat.PDF: PdfFormatOption(**pipeline), InputFormat.IMAGE: ImageFormatOption(**pipeline)}
    converter = DocumentConverter(format_options=formats)
    for kind in formats:
        converter.initialize_pipeline(kind)

    arguments.output.mkdir(parents=True, exist_ok=True)
    seconds = {}
    for file in arguments.files:
        started = time.perf_counter()
        markdown = converter.convert(file).document.export_to_markdown()
        (arguments.output / f"{file.stem}.md").write_text(markdown)
        seconds[file.name] = time.perf_counter() - started
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
