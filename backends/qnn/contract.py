"""The names and constants of Qualcomm's stock runner, which our files and our engine both follow.

With context C and N new tokens, a method takes tokens [1, N], a mask [1, 1, N, C], positions [1, N],
each layer's keys [1, K, D, C - N], then each layer's values [1, K, C - N, D]. It returns logits
[1, N, V], then the new keys and the new values. The past fills the mask from the left, and the new
tokens take its last N columns. A model with a sliding window takes a second mask before the positions.
"""

PREFILL = "prefill_forward"
DECODE = "kv_forward"
ATTEND = 65535  # the mask's code for a visible position; 0 hides one
