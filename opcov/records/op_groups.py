"""Groups of ops that opcov treats alike. A name is a stem, and so covers an op's spellings."""

from opcov.records.op_stems import stem


class OpGroup:
    """`"torch.linalg.qr" in group` holds if the group has `qr`."""

    def __init__(self, names: str) -> None:
        self.stems = frozenset(names.split())

    def __contains__(self, op: str) -> bool:
        return stem(op) in self.stems

    def __or__(self, other: "OpGroup") -> "OpGroup":
        return OpGroup(" ".join(self.stems | other.stems))


# Their matrices must be symmetric, triangular or well conditioned.
LINEAR_ALGEBRA = OpGroup("""
    cholesky cholesky_inverse cholesky_solve cond det eig eigh eigvals eigvalsh householder_product
    inv inverse ldl_factor ldl_solve logdet lstsq lu lu_factor lu_solve lu_unpack matrix_exp
    matrix_power matrix_rank orgqr ormqr pinv pinverse qr slogdet solve solve_triangular svd
    svd_lowrank svdvals tensorinv tensorsolve triangular_solve
""")
# Their inputs have a structure that random values would lose, though the CPU may not complain:
# such matrices, sorted sequences, repeated values, or boxes.
STRUCTURED = LINEAR_ALGEBRA | OpGroup("""
    bucketize isin searchsorted unique unique2 unique_consecutive unique_dim unique_dim_consecutive
    deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool
""")
# The signs of their factors are free, so only a loss that is even in them has one gradient.
FREE_SIGNS = OpGroup("eig eigh qr svd svd_lowrank")
SVD, QR = OpGroup("svd svd_lowrank"), OpGroup("qr")
# They take sequence lengths, which stay on the CPU wherever the data is.
TAKES_LENGTHS = OpGroup(
    "gru lstm pack_padded_sequence pad_packed_sequence pad_sequence rnn_relu rnn_tanh"
)
# PyTorch lets these mix CPU tensors with a device's, as it does scalars, so a backend should too.
TAKES_CPU_TENSORS = TAKES_LENGTHS | OpGroup("copy index index_put to type_as")
# They return a sequence of views, even if it has only one.
SPLITS = OpGroup("chunk dsplit hsplit split split_with_sizes tensor_split unbind vsplit")
# They draw at a rate that an argument gives, or only in training.
HAS_A_RATE = OpGroup("""
    alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout feature_dropout gru
    lstm multi_head_attention rnn_relu rnn_tanh rrelu rrelu_with_noise scaled_dot_product_attention
""")
# The numbers among their arguments become elements.
FILLS = OpGroup("""
    as_tensor fill fill_diagonal full full_like index_fill masked_fill new_full new_tensor
    scalar_tensor tensor
""")
# They divide by a spread to which `eps` is added.
NORMALIZATIONS = OpGroup("batch_norm fused_rms_norm group_norm instance_norm layer_norm rms_norm")
