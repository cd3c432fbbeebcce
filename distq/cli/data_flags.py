"""The flags that choose text, which `quantize` and `verify` share."""

from distq.cli.flags import Flags


def add_data_flags(group: Flags) -> None:
    group.values(
        "data",
        "SOURCE",
        "wikitext, self, a hub dataset, a file, a folder or a quoted glob; repeat it to mix; "
        "options follow commas, as in allenai/c4,config=de,split=train,weight=2 "
        "(default: wikitext, or self)",
    )
    group.value(
        "text_field",
        str,
        "NAME",
        "the field of records to read (default: messages, conversations, prompt and completion, "
        "or text)",
    )
