"""The names and constants of Qualcomm's stock runner, which our files and our engine both follow.

With context C and N new tokens, a method takes tokens [1, N], a mask [1, 1, N, C], positions [1, N],
each layer's keys [1, K, D, C - N], then each layer's values [1, K, C - N, D]. It returns logits
[1, N, V], then the new keys and the new values. The past fills the mask from the left, and the new
tokens take its last N columns. A model with a sliding window takes a second mask before the positions.

The stock runner calls two such methods. Where methods share their weights, a file has more, for our own runner.

Only our runner drives a model with recurrent state. Its methods take, after the values, the count of real tokens, int32
[1], and then each state; and return each state's next value last. A state has 16-bit entries, which the runner copies.
"""

from typing import NamedTuple

PREFILL = "prefill_forward"
DECODE = "kv_forward"
ATTEND = 65535  # the mask's code for a visible position; 0 hides one

COUNT = "count"
LOOKED_UP = "per_layer_rows"  # an input of the graph that the method fills itself, on the CPU
STATE_ZEROS = "get_state_zeros"  # a constant: for each recurrent state, the bits that stand for 0

FURTHER_SHAPES = "get_further_shapes"  # a constant: N and C of each further method, end to end
TREE_WIDTH = 16  # tokens that cost the HTP little more than one does
# A call costs what its graph's context does, however little is filled. So a long context has shorter ones beside it.
SHORTEST_CONTEXT, CONTEXT_FACTOR = 512, 4


class Shape(NamedTuple):
    width: int  # N
    context: int  # C

    @property
    def method(self) -> str:
        """The name of a further method."""
        return f"forward_{self.width}_of_{self.context}"

    @property
    def past(self) -> int:
        return self.context - self.width


def lookahead_names(context: int) -> dict[str, str]:
    """The stock runner's lookahead mode checks its guesses with DECODE. So in a file that is made for that mode,
    the tree's graph takes that name, and the graph for one token becomes a further method."""
    return {DECODE: Shape(1, context).method, Shape(TREE_WIDTH, context).method: DECODE}


def further_shapes(prefill: int, context: int) -> list[Shape]:
    """A method that checks a tree of drafts; and for each shorter context, that and a prefill.

    Our runner decodes with the tree alone, so a shorter context needs no method for one token.
    """
    if prefill <= TREE_WIDTH:
        return []
    shapes, shorter = [Shape(TREE_WIDTH, context)], SHORTEST_CONTEXT
    while 2 * shorter < context or (2 * shorter == context and shorter > SHORTEST_CONTEXT):
        shapes += [Shape(width, shorter) for width in (TREE_WIDTH, prefill) if 2 * width <= shorter]
        shorter *= CONTEXT_FACTOR
    return shapes
