"""The constants of the cost model, which tools/fit_costs.py fits. Times are in microseconds.

They are chosen to match H100 timings of whole plans, so read each as a rate in the model and not as a measurement by
itself. A `sharpness` is the exponent of `costs.slowest`.
"""


class ConvertX:
    fixed = 1.2
    bytes_per_us = 2530000.0


class Decoding:
    """These are relative to decoding narrow MXFP4 to 16-bit floats."""

    nvfp4 = 1.13
    any_mxfp4 = 1.2
    to_fp8 = 0.879


class Gemv:
    fixed = 0.579
    sharpness = 12.0
    row_round = 0.0514
    vector_round = 0.0388
    warp = 0.171
    load_latency = 0.147
    revisiting = 0.0045  # Memory is slower when each row is read in several short pieces.
    tail = 1.16  # The chip takes this many of a CTA's lives to drain.
    lockstep = 0.177  # The fewer CTAs an SM holds, the less one's loads overlap another's arithmetic.


class Sm80Gemm:
    fixed = 1.16
    sharpness = 11.3
    decode_mma_rows = 0.108
    multiply_fragment = 0.000699
    load_mma_tokens = 0.0982
    convert_mma_tokens = 0.102
    warp = 0.0175
    cold_warp = 2.62  # A warp is this much slower again on the part of the weight that was not prefetched.
    lone_warp = 1.02  # A warp is this much slower with no other to fill its stalls.
    load_latency = 0.211
    token_k_tile = 0.00556  # One K tile of one token takes this long to pass through L1.
    crowding = 0.369  # CTAs with room to spare settle unevenly, which gives the busiest SM this much of one more.
    staggering = 0.535  # Waves that do not run in lockstep cost this much less than whole ones.
    contention = 0.102  # A warp waits out this share of other warps' turns.
    ragged_latency = 0.0789  # A guarded load does not stay in flight across a turn.
    draining = 0.0121  # The chip empties during this share of the life of a CTA that starts late.
    late_start = 1.9
    finish_fragment = 0.00458
    finish_warp = 0.0538
    exchange = 0.343


class Sm90Gemm:
    fixed = 0.462
    sharpness = 4.12
    token_k_tile = 0.00235  # One warpgroup's 16-bit wgmmas take this long for one K tile of one token.
    promoting = 0.187  # Promoting the accumulators adds this share to the time of FP8 wgmmas.
    decode_k_tile = 0.149
    tensor_interference = 0.569  # Decoding and the tensor cores share the register file.
    lone_decode_k_tile = 0.223
    lone_tensor_share = 0.21
    sm_bytes_per_us = 194000.0
    l2_bytes_per_us = 19400000.0
    repack_k_tile = 0.048
    fill_latency = 0.698
    crowding = 0.018  # CTAs with room to spare settle unevenly, which adds this share to the main loop.
    cluster_start = 0.229  # A cluster is slow to launch, unless it can do so beside the previous GEMM.
    wide_cluster = 0.388
    restart = 1.24  # Each further wave of CTAs that are not persistent takes this long to start.
    multicast = 1.28
    power_saving = 0.0101  # Multicast saves power in L2, and the higher clock saves this share of a long GEMM.
    crowded_exchange = 0.0561
    tile = 0.471
    store_token = 0.00557
    exchange = 0.00431
    exchange_token = 0.00727
    cta_split = 0.0448
    cta_split_token = 0.00223
    scan = 0.578
    scan_k_tile = 0.0302


class QuantizeGemm:
    fixed = 1.46
    sharpness = 3.19
    decode_k_tile = 0.0871  # One warpgroup takes this long for one K tile, apart from the tensor cores.
    token_k_tile = 0.000723
    quantize_piece = 0.0268
    lone_turn = 0.13
    reading = 0.91  # Part of the weight is prefetched.
    warp = 0.0122
    store_token = 0.00495
    exchange = 0.199
    exchange_fragment = 0.0113


class StreamGemm:
    fixed = 1.43
    sharpness = 3.26
    reading = 0.92  # This is relative to `costs.reading`.
    last_turn = 0.216  # This share of a turn of all warps is left when the last byte has come.
    mma_turn = 0.121  # One warp takes this much of its scheduler for one K tile.
    wgmma_turn = 0.0905
    token_turn = 0.00108
    crowded_token_turn = 8.78e-05  # A token costs this much more for each further CTA on an SM.
    nvfp4_turn = 0.00552
    lone_turn = 0.0303  # A warp takes this much longer with no other to fill its stalls.
    sm_bytes_per_us = 190000.0
    interference = 0.303  # Filling the stages slows the consumers by this share of its time.
    fill_latency = 0.577
    queueing = 0.504  # A stage waits behind this many others.
    step = 0.0446  # A producer takes this long for a stage.
    piece = 0.0223  # It takes this much longer if the tile is no whole number of bands.
    finish_result = 0.000115
    finish_slice_result = 1.96e-05
    crowded_finish = 0.216  # Each further CTA on an SM adds this share.
    exchange_cta = 0.054
    exchange_result = 3.07e-05
    next_pass = 0.12
    restart = 2.14
    idle = 2.3  # An SM's tensor cores wait this long between two waves, over the number of its CTAs.
    staggering = 0.187  # Waves that do not run in lockstep cost this much less than whole ones.
    draining = 0.0509  # The chip empties during this share of the life of a CTA that starts late.


class Experts:
    sorting = 4.5
    look_up = 0.251  # Each later wave of `sm80_gemm`'s CTAs takes this long to find its experts.
    late_cta = 0.0286
    cluster_cta = 0.0256  # A CTA starts this much later for each other one in its cluster.
    streaming = 0.929  # A grouped `stream_mma` takes this many times as long as the dense model says.
    stream_start = 2.51  # The first GEMM cannot prefetch before it knows the experts.
    stream_slice = 0.178  # The second GEMM, whose K is often short, takes this long for each slice.
    stream_cluster_cta = 0.00988
    last_cta_bytes_per_us = 156000.0  # The chip drains while its last CTAs read.
    turnover_bytes = 973.0  # An SM has this much less in flight while CTAs come and go.
    index_token_k_tile = 0.0032
    hidden_tokens = 6  # The main loop hides the indexed loads of this many tokens.
    memory_bound_tokens = 16
    second_cta = 0.0196  # With tiles of that few tokens, two CTAs on an SM are this much slower than one.
