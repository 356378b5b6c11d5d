"""Every registered family against transformers. A new one needs a recipe in tests/tiny, and nothing here."""

import functools

import pytest

from benchmarks.precision import Reference, ask, compare
from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.families.registry import families, family_of
from mirada.ops.cpu import instruction_sets
from tests import tiny
from tests.driving import noise

# The modalities that a prompt needs, and its messages.
PROMPTS = {
    "text": ((), [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 12 > 3, señor? " * 4}]),
    "image": (("image",), ask(noise(0, 90, 61), "What is this?")),
    "two-images": (("image",), ask("Compare", noise(0, 33, 150), "with", noise(0, 70, 70), "closely.")),
}
KERNELS = [*instruction_sets(), "reference"]
# Bytes only: the reference would take a media token in the answer for a place to fill.
PARAMS = SamplingParams(seed=0, max_tokens=10, allowed_token_ids=list(range(256)), prompt_logprobs=3)


def prompts_for(name):
    """The last one asks the most of the model."""
    return [prompt for prompt, (needs, _) in PROMPTS.items() if set(needs) <= set(tiny.RECIPES[name].modalities)]


def cases():
    for name, recipe in tiny.RECIPES.items():
        prompts = prompts_for(name)
        yield from ((name, "plain", prompt, kernels) for prompt in prompts for kernels in KERNELS)
        yield from ((name, variant, prompts[-1], kernels) for variant in recipe.variants for kernels in KERNELS)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(name, variant="plain"):
        options = {} if variant == "plain" else tiny.RECIPES[name].variants[variant]
        folder = tiny.build(name, tmp_path_factory.mktemp(name), **options)
        return folder, Reference(folder)

    return build


@pytest.mark.parametrize("architecture", families())
def test_a_registered_family_has_a_recipe_for_all_its_modalities(architecture, built):
    names = [name for name, recipe in tiny.RECIPES.items() if recipe.architecture == architecture]
    assert names, f"tests/tiny has no recipe for {architecture}"
    for name in names:
        checkpoint = Checkpoint(str(built(name)[0]))
        family = family_of(checkpoint)
        assert family.architecture == architecture
        modalities = set(family.load_layout(checkpoint).placeholders)
        assert modalities == set(tiny.RECIPES[name].modalities)
        assert modalities <= {modality for needs, _ in PROMPTS.values() for modality in needs}


@pytest.mark.parametrize(("name", "variant", "prompt", "kernels"), list(cases()))
def test_float32_equals_the_reference(name, variant, prompt, kernels, built, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    folder, reference = built(name, variant)
    with LLM(folder, dtype="float32", device="cpu") as llm:
        result = compare(llm, reference, PROMPTS[prompt][1], PARAMS)
    assert result.theirs.std(dim=1).min() > 1, "logits this flat would hide a fault"
    assert result.largest_error < 1e-3
    reported = [*result.output.prompt_logprobs[1:], *result.output.outputs[0].logprobs]
    for entry, expected in zip(reported, result.theirs, strict=True):
        assert [value.logprob for value in entry.values()] == pytest.approx(expected[list(entry)].tolist(), abs=1e-3)


@pytest.mark.parametrize("name", tiny.RECIPES)
@pytest.mark.parametrize("kernels", instruction_sets())
def test_the_default_arithmetic_is_close_and_replays_to_the_bit(name, kernels, built, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    folder, reference = built(name)
    _, messages = PROMPTS[prompts_for(name)[-1]]
    with LLM(folder, device="cpu") as replaying, LLM(folder, device="cpu", enforce_eager=True) as eager:
        replayed, direct = (compare(llm, reference, messages, PARAMS) for llm in (replaying, eager))
    assert replayed.ours.equal(direct.ours)
    assert replayed.kl.mean() <= 0.0005
