"""What the shared tests of all families leave out of GLM-OCR and PaddleOCR-VL: above all, their published files."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe, Size
from mirada.families.registry import family_of
from mirada.layers.drafts.mtp import MtpHead
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.prompt.inputs import Chat
from mirada.verify.reference import Reference
from tests import tiny
from tests.families.test_published_configs import TEXTS, Listed, user
from tests.samples.listings import PUBLISHED, listing, needs_published
from tests.support.driving import noise, with_images
from tests.support.prompting import builder, grid, processor, tiny_folder
from tests.tiny.families import glm, paddleocr

PADDLE = PUBLISHED / "PaddleOCR-VL"
IMAGES = {"glm_ocr": "<|begin_of_image|><|image|><|end_of_image|>", "paddleocr_vl": paddleocr.IMAGE}
META = ReferenceOps(torch.device("meta"), torch.bfloat16)


def built_from(folder, tensors):
    """The layout and the model, which must account for every tensor."""
    checkpoint = Checkpoint(str(folder))
    family = family_of(checkpoint)
    layout = family.load_layout(checkpoint)
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    model = family.model_class()(Loader(META, weights), layout)
    weights.check_all_read()
    return layout, model


def glm_files(folder):
    """The published config, and the published processor's settings, which are in one file and name no video class."""
    shutil.copyfile(PUBLISHED / "GLM-OCR" / "config.json", folder / "config.json")
    settings = {
        "size": {"shortest_edge": 12544, "longest_edge": 9633792},
        "image_processor_type": "Glm46VImageProcessor",
        "processor_class": "Glm46VProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@needs_published
def test_glm_ocrs_published_config_has_the_hubs_counts(tmp_path):
    tensors = listing(PUBLISHED / "GLM-OCR")
    head = {name: torch.empty(shape, device="meta") for name, shape in glm.draft_head_shapes(tensors).items()}
    tensors |= head
    assert (len(tensors), sum(tensor.numel() for tensor in tensors.values())) == (526, 1_325_258_240)
    layout, model = built_from(glm_files(tmp_path), tensors)
    weights = StoredWeights(dict.fromkeys(head, Listed(head)))
    MtpHead(Loader(META, weights).at(*layout.mtp.prefixes), model.decoder, layout.mtp)
    weights.check_all_read()


@needs_published
def test_paddleocrs_published_config_has_the_hubs_count():
    config = transformers.PaddleOCRVLConfig.from_pretrained(PADDLE)
    with torch.device("meta"):
        built = transformers.PaddleOCRVLForConditionalGeneration(config).state_dict()
        siglip = transformers.SiglipVisionConfig(hidden_size=1152, intermediate_size=4304, num_hidden_layers=0)
        pooling = transformers.SiglipVisionModel(siglip).head.state_dict()
        tensors = {"visual.vision_model.embeddings.packing_position_embedding.weight": torch.empty(32768, 1152)}
    tensors |= {f"visual.vision_model.head.{name}": tensor for name, tensor in pooling.items()}
    for name, tensor in built.items():
        published = name.replace("model.visual", "visual").replace("model.projector", "mlp_AR")
        tensors[published.replace("language_model.", "")] = tensor
    assert sum(tensor.numel() for tensor in tensors.values()) == 958_588_736
    layout, _ = built_from(PADDLE, tensors)
    assert not layout.decoder.tied


@needs_published
@pytest.mark.parametrize("name", ["GlmOcr", "PaddleOcr"])
def test_grids_equal_the_references(name, tmp_path):
    folder = glm_files(tmp_path) if name == "GlmOcr" else PADDLE
    kind = transformers.Glm46VImageProcessorPil if name == "GlmOcr" else transformers.PaddleOCRVLImageProcessorPil
    theirs = kind.from_pretrained(folder)
    checkpoint = Checkpoint(str(folder))
    layout = family_of(checkpoint).load_layout(checkpoint)
    for width, height in [(10, 17), (17, 10), (900, 13), (9, 500), (27, 27), (333, 211), (1654, 2339), (2480, 2100)]:
        plan = layout.plan_image(ImageProbe(Size(width, height)), layout.default_options)
        picture = np.zeros((height, width, 3), np.uint8)
        expected = theirs([picture], do_rescale=False, do_normalize=False)["image_grid_thw"]
        assert [grid(plan, 14)] == np.asarray(expected).tolist(), (width, height)


@needs_published
@pytest.mark.parametrize("names_its_image_token", [False, True])
def test_paddleocrs_first_release_has_the_references_prompts(names_its_image_token, tmp_path):
    """Its template drops a plain string, and the markers too once a tokenizer has been saved with an image token."""
    folder = shutil.copytree(PADDLE, tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    role = {"image_token": paddleocr.MARKS["image_token_id"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=role)
    theirs = transformers.PaddleOCRVLProcessor(
        transformers.PaddleOCRVLImageProcessorPil.from_pretrained(folder), tokenizer
    )
    if names_its_image_token:
        tiny.edit_json(folder / "tokenizer_config.json", lambda values: values.update(role))
    picture = noise(0, 333, 211)
    image = {"type": "image", "image": picture}
    system = user("Be brief.") | {"role": "system"}
    reply = user("<fcel>a 12<nl>") | {"role": "assistant"}
    chats = [[system, user(text), reply, user(text)] for text in TEXTS]
    chats += [[user(image, "OCR:")], [user("Table Recognition:", image, image), reply, user(image)]]
    for messages in chats:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, image_token=paddleocr.IMAGE
        )
        pictures = [picture] * text.count(paddleocr.IMAGE)
        expected = list(theirs(text=[text], images=pictures or None)["input_ids"][0])
        assert builder(folder).build(Chat(messages=messages)).token_ids == expected, text
        if pictures:
            given = {"prompt_token_ids": expected, "multi_modal_data": {"image": pictures}}
            assert builder(folder).build(given).token_ids == expected
        else:
            plain = [message | {"content": message["content"][0]["text"]} for message in messages]
            assert builder(folder).build(Chat(messages=plain)).token_ids == expected, text


@pytest.mark.parametrize("name", IMAGES)
def test_processed_pixels_and_embeddings_equal_the_pictures(name, tmp_path_factory):
    folder = tiny_folder(name, tmp_path_factory)
    pictures = [noise(0, 112, 56), noise(1, 84, 140)]
    pixels = dict(processor(folder).image_processor(pictures, return_tensors="pt"))
    with torch.inference_mode():
        features = Reference(Checkpoint(str(folder)))._model.model.get_image_features(**pixels).pooler_output
    embeddings = {"image_embeds": torch.cat(features), "image_grid_thw": pixels["image_grid_thw"]}
    text = f"{IMAGES[name]} and {IMAGES[name]}OCR:"
    prompts = [with_images(text, *pictures)]
    prompts += [{"prompt": text, "multi_modal_data": {"image": given}} for given in (pixels, embeddings)]
    with LLM(folder, dtype="float32", enable_mm_embeds=True) as llm:
        raw, *others = llm.generate(prompts, SamplingParams(seed=0, max_tokens=5, ignore_eos=True, logprobs=0))
    for other in others:
        assert other.prompt_token_ids == raw.prompt_token_ids
        assert other.outputs[0].token_ids == raw.outputs[0].token_ids
        assert other.outputs[0].cumulative_logprob == pytest.approx(raw.outputs[0].cumulative_logprob, abs=1e-3)


def test_paddleocr_takes_bounds_and_refuses_options_for_video(tmp_path_factory):
    prompts = builder(tiny_folder("paddleocr_vl", tmp_path_factory))
    prompt = with_images(paddleocr.IMAGE, noise(0, 280, 280))
    assert prompts.build(prompt | {"mm_processor_kwargs": {"max_pixels": 9 * 28**2}}).media[0].tokens == 9
    with pytest.raises(RequestError, match="fps"):
        prompts.build(prompt | {"mm_processor_kwargs": {"fps": 1}})
