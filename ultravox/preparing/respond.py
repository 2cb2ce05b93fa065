"""Has an LLM write the reply that distillation trains on."""

import logging
import re

from ultravox.data.catalog import language_name
from ultravox.data.conversations import Conversation, read_whole_conversation
from ultravox.data.data_set import Row
from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import Record
from ultravox.evaluation.references.text_models import Chat, LocalModel, ServerModel
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, in_openai_form, parameters_by_name
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, Values, model_version, plain_columns
from ultravox.preparing.settings import RespondSettings
from ultravox.runtime.hardware import choose_device, tune_allocator
from ultravox.runtime.ranks import join_ranks

log = logging.getLogger(__name__)

# How a call begins in the common chat templates. One that cannot be parsed is left among the reply's words.
_UNREAD_CALL = re.compile(r'<\|?tool_call|\[TOOL_CALLS\]|<\|python_tag\|>|<function=|\{\s*"name"\s*:')


def _prompt(settings: RespondSettings) -> str | None:
    if settings.prompt is not None and AUDIO_PLACEHOLDER not in settings.prompt:
        raise InputError(f"--prompt needs {AUDIO_PLACEHOLDER} where the speech goes.")
    if settings.prompt is not None or not settings.continuation:
        return settings.prompt
    language = settings.language and f"{language_name(settings.language.lower()) or settings.language} "
    return f"Continue the following {language or ''}text in under 50 words: {AUDIO_PLACEHOLDER}"


def _conversation(values: Values, row: Row) -> Conversation:
    entry = SetEntry(row.entry.name, text_only=row.entry.text_only)
    conversation = read_whole_conversation(Record(values, row.record.file, row.record.line), entry)
    if conversation.clips and not any(conversation.transcripts or []):
        raise InputError("The row has no 'text' to reply to. Run `prepare transcribe` first.")
    return conversation


def _fault(reply: Reply, chat: Chat) -> InputError | None:
    if unknown := {call["function"]["name"] for call in reply.calls} - parameters_by_name(chat.tools).keys():
        return InputError(f"The reply calls {min(unknown)}, which is not among the row's tools.")
    if reply.was_cut and (reply.calls or not reply.words.strip()):
        return InputError("The reply reached --max_tokens within its reasoning or its calls.")
    if chat.tools and _UNREAD_CALL.search(reply.words):
        return InputError(f"The reply holds a malformed call: {reply.words:.200}")
    return None


def _with_reply(values: Values, reply: Reply) -> Values:
    """`response` holds only words, so a reply with more goes at the end of `messages`."""
    if not (reply.calls or reply.reasoning):
        return values | {"response": reply.text.strip()}
    turns = values.get("messages") or [{"role": "user", "content": values["prompt"]}]
    kept = {name: value for name, value in values.items() if name not in ("prompt", "response")}
    return kept | {"messages": [*turns, in_openai_form(reply.turn)]}


def run(settings: RespondSettings) -> None:
    if not settings.model:
        raise InputError("Give --model: the LLM that you will train with.")
    prompt, url = _prompt(settings), settings.server_url
    ranks = join_ranks("cpu" if url else choose_device(settings.device))
    job = Job(settings, ranks=ranks)
    tune_allocator()
    model = ServerModel(url, settings.model) if url else LocalModel(settings.model, ranks.device, settings.data_type)

    def read(row: Row, index: int) -> tuple[Values, Chat]:
        values = plain_columns(row)
        alone = " ".join([AUDIO_PLACEHOLDER] * len(values["audio"]))
        values = job.manifest_row(values, index)
        values.pop("response_was_cut", None)  # it describes the reply that is being replaced
        if prompt is not None or not (values.get("messages") or values.get("prompt")):
            values = {name: value for name, value in values.items() if name != "messages"} | {"prompt": prompt or alone}
        conversation = _conversation(values, row)
        if values.get("messages"):
            values["messages"] = conversation.turns
        chat = Chat(conversation.turns, conversation.transcripts or [], conversation.tools)
        model.check(chat)
        return values, chat

    def labelled(values: Values, chat: Chat, reply: Reply | InputError) -> Values | InputError:
        if isinstance(reply, InputError):
            return reply
        return _fault(reply, chat) or (
            _with_reply(values, reply)
            | {"response_source": f"model-written: {settings.model}"}
            | ({"continuation": reply.text.strip()} if settings.continuation else {})
            | ({"response_was_cut": True} if reply.was_cut else {})
        )

    def finish(batch: list[tuple[Values, Chat]]) -> list[Values | InputError]:
        replies = model.reply([chat for _, chat in batch], settings.max_tokens)
        return [labelled(values, chat, reply) for (values, chat), reply in zip(batch, replies, strict=True)]

    version = None if url else model_version(settings.model)
    with job.run("Responding", settings.batch_size, read, finish, version) as results:
        job.write(job.output.name, results())
        if cut := sum("response_was_cut" in row for row in results()):
            log.info("%d replies reached --max_tokens. They are marked, and are learnt with no end of turn.", cut)
