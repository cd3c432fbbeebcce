"""The public datasets that a model is calibrated on when no `--data` is given."""

from distq.settings.data import Source

# By kind of text, with each one's licence. Tool calls have a syntax of each model's own, so the
# model writes those.
MIX = {
    "prose": Source("wikitext", 5),  # CC BY-SA
    "chat": Source("hf:HuggingFaceH4/ultrachat_200k", 3, "messages", split="train_sft"),  # MIT
    "code": Source("hf:bigcode/self-oss-instruct-sc2-exec-filter-50k", 3),  # ODC-By
    "reasoning": Source(
        "hf:open-r1/OpenR1-Math-220k", 2, "messages", config="default"
    ),  # Apache-2.0
    "languages": Source("hf:CohereLabs/aya_dataset", 2, config="default"),  # Apache-2.0
    "tools": Source("self", 1),
}
OF_CHATS = ("chat", "tools")  # which a model without a template never meets
