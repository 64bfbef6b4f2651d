"""The words for each change that the loop makes to a request, for the log and the timeline."""

from toolbound._core.entries import Adjustment, Rewrite

ADJUSTMENTS: dict[Adjustment, str] = {
    "forcing": "the API rejected a forced tool_choice, so the model is instructed instead",
    "thinking": "the API rejected a thinking signature, so the thinking is dropped from the history",
    "container": "the API rejected the container, so the run goes on without it",
    "cache": "the API rejected automatic caching, so the last block is marked instead",
    "markers": "the API rejected a cache marker, so none is sent",
}
REWRITES: dict[Rewrite, str] = {
    "summarized": "a summary replaced the earlier messages",
    "trimmed": "the earlier messages were dropped without a new summary",
    "postponed": "no whole summary could be had, so the history stays as it is for now",
    "clipped": "the longest messages were cut short to fit",
    "media": "pictures or documents were scaled down or left out, to stay within the API's limits",
    "shed": "the endpoint refused the request's size, so older pictures, documents or results for code were left out",
    "references": "a search had loaded tools that are gone, or in a way that this model lacks, so it is now text",
    "spent": "the model's code has ended, so the large results that it was given are no longer sent",
    "container": "the code that waited for a result is gone with its container, so the model gets that result",
    "with_thinking": "the endpoint asked for its thinking, so that is sent back to it",
    "without_unsigned": "the endpoint rejected the request, so it is tried without the unsigned thinking",
    "repaired": "the API rejected the history, so it was repaired",
}
UNDONE = "the request still failed, so the changes to the history were undone"
