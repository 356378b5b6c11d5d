from mirada.families.registry import Family

FAMILY = Family(
    architecture="LlavaForConditionalGeneration",
    layout="mirada_llava.layout:LlavaLayout",
    model="mirada_llava.model:Llava",
)
