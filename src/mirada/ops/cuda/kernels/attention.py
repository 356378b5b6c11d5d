"""Attention with an online softmax, over a paged cache or over contiguous segments.

Sizes and strides that a model fixes are constants, so that loads stay vectorised for a head of 72 channels. What
changes from step to step is exempt from specialisation, so that it never causes a compilation.
"""

import triton
import triton.language as tl


@triton.jit
def _find_tile(starts, sequences, rows, tile, TOKENS: tl.constexpr):
    """A tile's sequence, that sequence's first row and number of rows, and the first of them in the tile.

    Sequence s owns the tiles from starts[s] // TOKENS + s on, which is at most one too many. The padding rows count
    as one more sequence. A spare tile gets a negative offset.
    """
    passed = tl.zeros([512], tl.int32)
    for base in range(0, sequences, 512):
        later = base + 1 + tl.arange(0, 512)
        begins = tl.load(starts + later, mask=later <= sequences, other=0) // TOKENS + later
        passed += ((later <= sequences) & (begins <= tile)).to(tl.int32)
    sequence = tl.sum(passed, 0)
    first = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1, mask=sequence < sequences, other=rows) - first
    # Last rows first: they see the most keys, and should not be what the card waits for at the end.
    place = tl.cdiv(count, TOKENS) - 1 - (tile - first // TOKENS - sequence)
    return sequence, first, count, place * TOKENS


@triton.jit
def _load(rows, live, FROM: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, MASKED: tl.constexpr):
    """WIDTH channels of each of the pointers `rows`, with zeros past DIM and, if MASKED, where not `live`."""
    channels = FROM + tl.arange(0, WIDTH)[None, :]
    if MASKED:
        x = tl.load(rows[:, None] + channels, mask=live[:, None] & (channels < DIM), other=0.0)
    elif FROM + WIDTH > DIM:
        x = tl.load(rows[:, None] + channels, mask=channels < DIM, other=0.0)
    else:
        x = tl.load(rows[:, None] + channels)
    return x


@triton.jit
def _store(rows, live, x, FROM: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr):
    channels = FROM + tl.arange(0, WIDTH)[None, :]
    tl.store(rows[:, None] + channels, x.to(rows.dtype.element_ty), mask=live[:, None] & (channels < DIM))


@triton.jit
def _accumulate(
    main, rest, peak, total, q_main, q_rest, keys, values, blocks, block_stride, begin, end, own, newest, scale,
    K_ROW: tl.constexpr, V_ROW: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds tokens `begin` to `end` to the softmax. Unless MASKED, they are whole steps that every query sees."""
    # From 0: with a computed start, Triton 3.8 loses the loads' alignment, and neither widens nor pipelines them.
    for step in range(tl.cdiv(end - begin, STEP)):
        tokens = begin + step * STEP + tl.arange(0, STEP)
        live = tokens < end
        if BLOCK > 0:
            block = tl.load(blocks + tokens // BLOCK * block_stride, mask=live, other=0)
            slots = (block * BLOCK + tokens % BLOCK).to(tl.int64)
        else:
            slots = tokens.to(tl.int64)
        k_rows = keys + slots * K_ROW
        v_rows = values + slots * V_ROW
        k_main = _load(k_rows, live, 0, MAIN, DIM, MASKED).to(q_main.dtype)  # The cache may be in FP8.
        scores = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
        if REST > 0:
            k_rest = _load(k_rows, live, MAIN, REST, DIM, MASKED).to(q_main.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if MASKED:
            visible = live[None, :] & (tokens[None, :] <= newest[:, None])
            if WINDOW > 0:
                visible = visible & (tokens[None, :] > own[:, None] - WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        narrow = weights.to(q_main.dtype)
        v_main = _load(v_rows, live, 0, MAIN, DIM, MASKED).to(q_main.dtype)
        main = tl.dot(narrow, v_main, main * decay[:, None], input_precision="ieee")
        if REST > 0:
            v_rest = _load(v_rows, live, MAIN, REST, DIM, MASKED).to(q_main.dtype)
            rest = tl.dot(narrow, v_rest, rest * decay[:, None], input_precision="ieee")
    return main, rest, peak, total


@triton.jit(do_not_specialize=["starts", "lengths", "ahead", "blocks", "blocks_row", "sequences", "rows"])
def attend(
    queries, keys, values, out, shares, starts, lengths, ahead, blocks, blocks_row, block_stride, sequences, rows,
    scale, Q_ROW: tl.constexpr, Q_HEAD: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr, V_ROW: tl.constexpr,
    V_HEAD: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr,
    REST: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, AHEAD: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles * KV_HEADS, splits). A tile is TILE // GROUP rows of one sequence, for the heads of one KV head.

    With a BLOCK size, it reads a cache; with 0, each segment of the keys is seen whole. A head is held as
    MAIN + REST channels, two powers of two. `scale` is positive and in base 2. With several splits, the results go to
    `shares`, [rows, heads, splits, DIM + 4], each followed by the logarithm of its weight.
    """
    TOKENS: tl.constexpr = TILE // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    sequence, first, count, offset = _find_tile(starts, sequences, rows, tl.program_id(0) // KV_HEADS, TOKENS)
    if offset < 0:
        return
    lanes = tl.arange(0, TILE)
    places = offset + lanes // GROUP
    stop = tl.minimum(offset + TOKENS, count)
    live = places < stop
    row = (first + places).to(tl.int64)
    head = kv_head * GROUP + lanes % GROUP
    q_rows = queries + row * Q_ROW + head * Q_HEAD
    q_main = _load(q_rows, live, 0, MAIN, DIM, True)
    main = tl.zeros([TILE, MAIN], tl.float32)
    if REST > 0:
        q_rest = _load(q_rows, live, MAIN, REST, DIM, True)
        rest = tl.zeros([TILE, REST], tl.float32)
    else:
        q_rest = tl.zeros([1], tl.float32)
        rest = tl.zeros([1], tl.float32)
    peak = tl.full([TILE], -1e30, tl.float32)  # It is finite, so that a query that sees nothing gives no NaN.
    total = tl.zeros([TILE], tl.float32)
    keys += kv_head.to(tl.int64) * K_HEAD
    values += kv_head.to(tl.int64) * V_HEAD

    # Some query of the tile sees each token from `begin` to `end`, and none sees more than its `newest`.
    # A window is counted back from the query's `own` token.
    real = sequence < sequences
    if BLOCK > 0:
        past = tl.load(lengths + sequence, mask=real, other=0) - count
        blocks += sequence.to(tl.int64) * blocks_row
        own = past + places
        newest = own
        begin = tl.maximum(past + offset + 1 - WINDOW, 0) if WINDOW > 0 else 0
        end = tl.where(real, past + stop, 0)
        common_end = past + offset + 1
        if AHEAD:
            newest = own + tl.load(ahead + row, mask=live, other=0)
            end = tl.where(real, tl.max(tl.where(live, newest, 0), 0) + 1, 0)
        if not CAUSAL:
            end = past + count
            newest = end + tl.zeros([TILE], tl.int32)
            own = newest
            common_end = end
        share = tl.cdiv(end - begin, STEP * tl.num_programs(1)) * STEP
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
    else:
        begin = first
        end = tl.where(real, first + count, first)
        newest = end + tl.zeros([TILE], tl.int32)
        own = newest
        common_end = end

    if TILE > 16:  # A thin tile waits for memory, and is better off with one unbroken pipeline.
        if WINDOW > 0:
            edge = tl.minimum(begin + tl.cdiv(tl.maximum(past + stop - WINDOW - begin, 0), STEP) * STEP, end)
            main, rest, peak, total = _accumulate(
                main, rest, peak, total, q_main, q_rest, keys, values, blocks, block_stride, begin, edge, own, newest,
                scale, K_ROW, V_ROW, DIM, MAIN, REST, BLOCK, WINDOW, STEP, True,
            )  # fmt: skip
            begin = edge
        edge = begin + tl.maximum(tl.minimum(common_end, end) - begin, 0) // STEP * STEP
        main, rest, peak, total = _accumulate(
            main, rest, peak, total, q_main, q_rest, keys, values, blocks, block_stride, begin, edge, own, newest,
            scale, K_ROW, V_ROW, DIM, MAIN, REST, BLOCK, WINDOW, STEP, False,
        )  # fmt: skip
        begin = edge
    main, rest, peak, total = _accumulate(
        main, rest, peak, total, q_main, q_rest, keys, values, blocks, block_stride, begin, end, own, newest,
        scale, K_ROW, V_ROW, DIM, MAIN, REST, BLOCK, WINDOW, STEP, True,
    )  # fmt: skip

    total = tl.where(total > 0, total, 1.0)
    inverse = (1.0 / total)[:, None]
    index = row * (KV_HEADS * GROUP) + head
    if tl.num_programs(1) == 1:
        _store(out + index * DIM, live, main * inverse, 0, MAIN, DIM)
        if REST > 0:
            _store(out + index * DIM, live, rest * inverse, MAIN, REST, DIM)
    elif BLOCK > 0:
        share_rows = shares + (index * tl.num_programs(1) + tl.program_id(1)) * (DIM + 4)
        _store(share_rows, live, main * inverse, 0, MAIN, DIM)
        if REST > 0:
            _store(share_rows, live, rest * inverse, MAIN, REST, DIM)
        tl.store(share_rows + DIM, peak + tl.log2(total), mask=live)


@triton.jit(do_not_specialize=["splits"])
def merge(shares, out, splits, DIM: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr):
    """Grid: (rows * heads,). Averages the shares that `attend` left, by their weights."""
    index = tl.program_id(0).to(tl.int64)
    live = tl.arange(0, MOST) < splits
    share_rows = shares + (index * splits + tl.arange(0, MOST)) * (DIM + 4)
    parts = _load(share_rows, live, 0, WIDTH, DIM, True)
    logarithms = tl.load(share_rows + DIM, mask=live, other=float("-inf"))
    weights = tl.exp2(logarithms - tl.max(logarithms, 0))
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    channels = tl.arange(0, WIDTH)
    tl.store(out + index * DIM + channels, mean.to(out.dtype.element_ty), mask=channels < DIM)
