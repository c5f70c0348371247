import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import ck_mlir as ck
from ck_mlir import dtypes
from ck_mlir.dlpack import capsule as protocol
from ck_mlir.dlpack import empty_like, view_of
from ck_mlir.errors import OperandError


class Foreign:
    """A tensor of a library that ck_mlir knows only through DLPack and the array API."""

    device = "cpu"

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __array_namespace__(self):
        return SimpleNamespace(
            empty=lambda shape, dtype, device: Foreign(np.empty(shape, dtype)),
            permute_dims=lambda x, axes: Foreign(x.tensor.transpose(axes)),
        )


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class Edited(Foreign):
    """Has DLPack fields that numpy never sets."""

    def __init__(self, tensor, edit):
        self.tensor, self.edit = tensor, edit

    def __dlpack__(self):
        capsule = self.tensor.__dlpack__()
        self.edit(protocol.DLTensor.from_address(protocol._capsule_pointer(capsule, b"dltensor")))
        return capsule


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


every_route = pytest.mark.parametrize("wrap", [np.asarray, Foreign, Legacy])


@every_route
@pytest.mark.parametrize(
    ("index", "offset", "strides"),
    [
        (np.s_[:], 0, (6, 1)),
        (np.s_[1:, 1::2], 7, (6, 2)),
        (np.s_[::-1, 2], 20, (-6,)),
        (np.s_[2, 3, ...], 15, ()),
    ],
)
def test_view_locates_the_elements(wrap, index, offset, strides):
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    view = view_of(wrap(base[index]))
    assert (view.address, view.strides) == (base.ctypes.data + 4 * offset, strides)
    assert (view.dtype, view.device, view.read_only) == (dtypes.f32, "cpu", False)
    np.testing.assert_array_equal(view.as_numpy(), base[index], strict=True)
    assert np.shares_memory(view.as_numpy(), base)


@every_route
def test_empty_tensor(wrap):
    assert view_of(wrap(np.empty((3, 0), np.float16))).as_numpy().shape == (3, 0)


@every_route
def test_memory_lives_exactly_as_long_as_its_views(wrap):
    array = np.ones(8, np.float32)
    alive = weakref.ref(array)
    again = view_of(wrap(array)).as_numpy()
    del array
    gc.collect()
    assert alive() is not None
    del again
    assert alive() is None


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_read_only_is_kept(wrap):
    view = view_of(wrap(np.broadcast_to(np.float32(1), (2, 3))))
    assert (view.read_only, view.strides) == (True, (0, 0))
    assert not view.as_numpy().flags.writeable


def test_byte_offset_and_absent_strides():
    def edit(tensor):
        tensor.data, tensor.byte_offset, tensor.strides = tensor.data - 64, 64, None

    array = np.ones((2, 3, 4), np.int32)
    view = view_of(Edited(array, edit))
    assert (view.address, view.strides) == (array.ctypes.data, (12, 4, 1))


@pytest.mark.parametrize(("code", "name"), [(2, "cuda:3"), (10, "hip:3")])
def test_gpu_tensor_is_named_and_kept_from_numpy(code, name):
    def edit(tensor):
        tensor.device_type, tensor.device_id = code, 3

    view = view_of(Edited(np.ones(2), edit))
    assert view.device == name
    with pytest.raises(OperandError, match=name):
        view.as_numpy()


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        ([1.0], "a list is not a tensor"),
        (np.ones(2, np.complex128), "complex128 is not supported"),
        (Foreign(np.ones(2, np.complex64)), "complex64 is not supported"),
        (Foreign(np.array(["text"])), "refused to share"),
        (Edited(np.ones(2), lambda tensor: setattr(tensor, "device_type", 8)), "device type 8"),
        (np.ones(2, np.dtype(np.float32).newbyteorder()), "byte order"),
        (np.ones(3, "f4,i1")["f0"], "not whole f32 elements"),
    ],
)
def test_refusals(tensor, complaint):
    with pytest.raises(OperandError, match=complaint):
        view_of(tensor)


def test_only_on_a_gpu_must_a_tensor_start_at_a_multiple_of_its_element():
    x = np.ones(65, np.uint8)[1:].view(np.float32).reshape(4, 4)
    x[...] = np.arange(16).reshape(4, 4)
    assert np.array_equal(ck.gemm(Foreign(x), x, out=np.empty_like(x), device="cpu"), x @ x)
    with pytest.raises(OperandError, match="not a multiple of its element size"):
        ck.Gemm.like(replace(view_of(x), device="hip:0"), x)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_by_every_route(dtype, torch):
    array = np.array([[1, 2, 3], [4, 6, 8]]).astype(dtype.numpy)
    tensor = torch.tensor([[1, 2, 3], [4, 6, 8]]).to(getattr(torch, dtype.numpy.name))
    for source in array.T[1:], tensor.T[1:], Foreign(tensor.T[1:]):
        view = view_of(source)
        assert (view.dtype, view.strides) == (dtype, (1, 3))
        assert view.as_numpy().tolist() == array.T[1:].tolist()


def test_torch_tensor_whose_memory_is_not_its_value_is_refused(torch):
    for tensor, complaint in [
        (torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(2, dtype=torch.complex64).conj(), "complex64"),
        (torch.eye(2).to_sparse(), "dense"),
        (torch.empty(2, device="meta"), "on meta"),
    ]:
        with pytest.raises(OperandError, match=complaint):
            view_of(tensor)


def test_gradient_is_not_dropped_in_silence(torch):
    weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(OperandError, match="requires grad"):
        view_of(weight)
    with torch.no_grad():
        assert view_of(weight).address == weight.data_ptr()


@pytest.mark.parametrize("library", ["numpy", "torch", "array API"])
def test_empty_like_keeps_the_library_and_the_layout(library):
    if library == "torch":
        example = pytest.importorskip("torch").ones(1)
    else:
        example = np.ones(1) if library == "numpy" else Foreign(np.ones(1))
    tensor = empty_like(example, (2, 3, 4), (1, 8, 2), dtypes.f16)
    view = view_of(tensor)
    assert type(tensor) is type(example)
    assert (view.shape, view.strides, view.dtype, view.read_only) == ((2, 3, 4), (1, 8, 2), dtypes.f16, False)
    assert view_of(empty_like(example, (0, 3), (3, 1), dtypes.f32)).shape == (0, 3)


@pytest.mark.parametrize(
    ("example", "strides"),
    [(Foreign(np.ones(1)), (8, 1)), (SimpleNamespace(), (3, 1))],
    ids=["padded", "no API"],
)
def test_empty_like_asks_for_out_where_it_cannot_allocate(example, strides):
    with pytest.raises(OperandError, match="Pass out="):
        empty_like(example, (2, 3), strides, dtypes.f32)


def test_a_forward_mode_tangent_is_refused_even_after_a_plain_call():
    torch = pytest.importorskip("torch")
    x, forward_ad = torch.ones(4, 4), torch.autograd.forward_ad
    with forward_ad.dual_level():
        ck.gemm(x, x, device="cpu")
        with pytest.raises(ck.OperandError, match="tangent"):
            ck.gemm(forward_ad.make_dual(x, x), x, device="cpu")
