"""What a read hook returns, turns of named regions, as a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..chat.messages import role_of
from ..chat.sample import ASSISTANT, Chat, Document, Image, Markup, Pair, Region, Sample, Turn
from ..chat.values import checked_weight
from ..records.objects import BadRecord
from ..records.skip_log import SkipLog
from .hooks import BUILT_IN, Turns, account_for_fields
from .read import suggestion

_LISTS = ("semantic_loss_weight", "semantic_drop_mask", "semantic_attention_mask")
_TURN_KEYS = frozenset({"type", "content", *_LISTS})
_SHAPE = "the read hook should return a list of turns, as in [{'type': 'prompt', 'content': [{'text': '...'}]}]."

Content = Region | Image


@dataclass(frozen=True)
class RegionReader:
    """A config's hook as the `read_hook` of `encode`. Its fields' names and values are hashed into stores."""

    hook: "partial[Turns]"
    by_name: Mapping[str, Mapping[str, Any]]  # For each of _LISTS, the config's value for a region of some name.
    pretraining: bool
    packed: bool
    multimodal: bool
    separator: str
    end_token: str

    @property
    def settings_text(self) -> str | None:
        """All that decides the samples, unless the user's code has a part in that."""
        if self.hook.func not in BUILT_IN.values():
            return None
        return ascii({**vars(self), "hook": (self.hook.func.__name__, sorted(self.hook.keywords.items()))})

    @property
    def settings(self) -> dict[str, str]:
        """What the config says of the samples. A store records it."""
        name = getattr(self.hook.func, "__name__", type(self.hook.func).__name__)
        settings = {key: value for key, value in vars(self).items() if key not in ("hook", "by_name")}
        settings |= {key: sorted(values.items()) for key, values in self.by_name.items()}
        settings |= {"read_hook": name, "read_hook_kwargs": sorted(self.hook.keywords.items())}
        return {key: ascii(value) for key, value in settings.items()}

    def __call__(self, row: Any) -> Sample | None:
        if not (turns := self.hook(row)):
            return None
        if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
            raise BadRecord(_SHAPE)
        if self.pretraining:
            return self._document([part for turn in turns for part in self._parts(turn, 1.0)])
        types = [turn.get("type") for turn in turns]
        if is_pair := ("prompt" in types or "completion" in types):
            if others := [type for type in types if type not in ("prompt", "completion", "system")]:
                raise BadRecord(f"a turn of the type {others[0]!r:.60} is among prompts and completions. Fix the hook.")
        else:
            types = [role_of(type) for type in types]
        contents = [
            self._parts(turn, 1.0 if type in (ASSISTANT, "completion") else 0.0)
            for type, turn in zip(types, turns, strict=True)
        ]
        if any(isinstance(part, Region) and not part.text for parts in contents for part in parts):
            return None
        kept = [(str(type), parts) for type, parts in zip(types, contents, strict=True) if parts]
        if is_pair:
            return self._joined(kept)
        return Chat([Turn(role, parts, parts[-1].weight if role == ASSISTANT else 0.0) for role, parts in kept])

    def account_for_fields(self, row: Any, sample: Sample, skip_log: SkipLog) -> None:
        """Only the user knows what their own hook reads."""
        if not self.pretraining and self.hook.func in BUILT_IN.values():
            account_for_fields(self.hook, row, sample, skip_log)

    def _document(self, parts: list[Content]) -> Sequence[Content]:
        if any(isinstance(part, Image) for part in parts):
            return [part for part in parts if isinstance(part, Image) or part.text]
        parts = [part for part in parts if part.text]
        # Unpacked, a first token is never a target. Saved states have it with a weight of 1.
        return Document(parts if self.packed or not parts else [Region("", 1.0), *parts])

    def _joined(self, turns: list[tuple[str, list[Content]]]) -> list[Content]:
        joined = Pair()
        for number, (type, parts) in enumerate(turns, 1):
            joined += parts
            if type == "prompt" and self.separator:
                joined.append(Markup(self.separator, 0.0))
            elif type == "completion" and number < len(turns):  # The last one gets the end token as any sample does.
                joined.append(Markup(self.end_token, parts[-1].weight))
        return joined

    def _parts(self, turn: Mapping[str, Any], default_weight: float) -> list[Content]:
        if unknown := turn.keys() - _TURN_KEYS:
            key = min(map(str, unknown))
            raise BadRecord(f"the read hook gave a turn with the key {key!r}. {suggestion(key, _TURN_KEYS)}")
        if not isinstance(content := turn.get("content"), list | tuple):
            raise BadRecord(_SHAPE)
        lists = {key: turn[key] for key in _LISTS if turn.get(key) is not None}
        for key, values in lists.items():
            if not isinstance(values, list | tuple) or len(values) != len(content):
                raise BadRecord(f"{key} should be a list with one value for each of a turn's {len(content)} regions.")
        parts: list[Content] = []
        for place, region in enumerate(content):
            names = region.keys() - {"include_tags"} if isinstance(region, Mapping) else ()
            if len(names) != 1:
                raise BadRecord("a region should have one name and its value, as in {'text': '...'}. Fix the hook.")
            (name,) = names
            weight, dropped, attended = (
                lists[key][place] if key in lists else self.by_name[key].get(name, default)
                for key, default in zip(_LISTS, (0.0 if name == "image" else default_weight, False, True), strict=True)
            )
            if dropped:
                continue
            if self.multimodal and not attended:
                raise BadRecord("a semantic_attention_mask of false is not supported. Drop the region instead.")
            part = self._part(name, region[name], checked_weight(weight))
            if region.get("include_tags") and (part.text or isinstance(part, Image)):
                opening, closing = (f"<|{name}|>",) * 2 if self.pretraining else (f"<{name}>", f"</{name}>")
                parts += [Markup(opening, part.weight), part, Markup(closing, part.weight)]
            else:
                parts.append(part)
        return parts

    def _part(self, name: str, value: Any, weight: float) -> Content:
        if name != "image":
            if not isinstance(value, str | None):
                raise BadRecord(f"the region {name!r} holds {type(value).__name__}, not text. Fix the hook.")
            return Region(value or "", weight)
        if not self.multimodal:
            raise BadRecord("the row has an image. Set dataset.is_multimodal, or drop it with semantic_drop_mask.")
        if weight:
            raise BadRecord("an image cannot have a semantic_loss_weight above 0. Set it to 0.")
        return Image(value)
