"""The GEMM views must say exactly what the graph says, or the graph must be refused."""

import numpy as np
import pytest
from graph_values import Machine, graph_of
from tensor_chains import Chain

from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.kernels.contraction.match import match
from support import reseed


def check(chain, *results):
    with graph_of(text := chain.text(*results)) as graph:
        outputs = Machine(graph, [x.data for x in chain.arguments]).run_gemms(match(graph))
    for output, result in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(output, result.data, err_msg=text)


@pytest.mark.draws(4)
def test_any_transposes_and_reshapes_of_a_result_are_fused(seed):
    for number in range(20):
        chain = Chain(reseed([seed, number]))
        result = chain.repeat(chain.rearranged, chain.product(), 6)
        check(chain, chain.repeat(chain.placed, result, 1))


@pytest.mark.draws(4)
def test_random_functions_of_a_product_are_right_or_refused(seed):
    matched = 0
    for number in range(40):
        chain = Chain(reseed([seed, number]))
        c = chain.repeat(chain.changed if number % 2 else chain.rearranged, chain.product(), 2)
        rows = [chain.repeat(chain.rearranged, chain.reduced(c), 2) for _ in range(number % 3)]
        try:
            check(chain, c, *rows)
            matched += 1
        except Unsupported:
            pass
    assert matched >= 10


def test_a_reduction_down_the_columns_is_one_along_the_rows_of_the_transposed_product():
    chain = Chain(reseed(0))
    c = chain.matmul(chain.argument(4, 3), chain.argument(3, 5))
    check(chain, c, chain.reduce("maximumf", c, [0], chain.argument(5)))


def test_parts_are_written_in_their_order():
    chain = Chain(reseed(0))
    first, second = (chain.matmul(chain.argument(3, 2), chain.argument(2, 3)) for _ in range(2))
    whole = chain.argument(5, 4)
    for part in (second, chain.argument(4, 2), first):
        whole = chain.placed(part, whole)
    check(chain, chain.transpose(second, [1, 0]), chain.collapse(whole, 0))


def test_only_an_op_that_multiplies_two_operands_itself_is_a_contraction():
    chain = Chain(reseed(0))
    products = chain.combine("mulf", chain.argument(4, 3), chain.argument(4, 3))
    with graph_of(chain.text(chain.reduce("addf", products, [1], chain.filled((4,), 0)))) as graph:
        assert match(graph) is None


def rows_of(chain, c, axis=1):
    return chain.reduce("addf", c, [axis], chain.filled((4,), 0))


REFUSED = {
    "is sliced, padded or broadcast": [
        lambda chain, c: chain.slice(c, slice(2), slice(4)),
        lambda chain, c: chain.pad(chain.slice(c, slice(3), slice(4)), [0, 0], [1, 0], 0),
        lambda chain, c: chain.broadcast(chain.slice(c, slice(2), slice(4)), 0, 2),
        lambda chain, c: chain.broadcast(rows_of(chain, c), 1, 4),
    ],
    "at two positions": [lambda chain, c: chain.combine("addf", c, chain.transpose(c, [1, 0]))],
    "a contraction and its row reduction": [
        lambda chain, c: chain.combine("addf", c, chain.broadcast(rows_of(chain, c), 1, 4)),
        lambda chain, c: chain.combine("addf", c, chain.matmul(*chain.arguments[::-1])),
    ],
    "different axes": [lambda chain, c: chain.combine("addf", rows_of(chain, c), rows_of(chain, c, 0))],
    "different rows": [lambda chain, c: chain.combine("addf", r := rows_of(chain, c), chain.roll(r, 0, 1))],
    "parts of its rows": [
        lambda chain, c: chain.reduce("addf", chain.expand(c, 1, 2), [2], chain.filled((4, 2), 0)),
    ],
    "starts from the result of another": [lambda chain, c: chain.matmul(*chain.arguments, start=c)],
    "several parts": [lambda chain, c: chain.placed(c, chain.placed(c, chain.argument(8, 8)))],
}


@pytest.mark.parametrize(("message", "make"), [(message, x) for message, makers in REFUSED.items() for x in makers])
def test_a_result_that_does_not_use_each_sum_once_is_refused(message, make):
    chain = Chain(reseed(0))
    result = make(chain, chain.matmul(chain.argument(4, 4), chain.argument(4, 4)))
    with pytest.raises(Unsupported, match=message):
        check(chain, result)


@pytest.mark.parametrize(("m", "n"), [(3, 5), (1, 1)])
def test_a_result_of_run_time_size_is_flattened_before_its_epilogue(m, n):
    text = """
    func.func @f(%a: tensor<?x2xf32> {ck.shape = ["m", 2]},
                 %b: tensor<2x?xf32> {ck.shape = [2, "n"], ck.strides = ["n", 1]},
                 %d: tensor<?x?xf32> {ck.shape = ["m", "n"], ck.strides = ["n", 1]},
                 %e: tensor<?x?xf32> {ck.shape = ["m", "n"], ck.strides = ["n", 1], ck.role = "output"})
        -> tensor<?x?xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %m = tensor.dim %d, %c0 : tensor<?x?xf32>
      %n = tensor.dim %d, %c1 : tensor<?x?xf32>
      %c = linalg.matmul ins(%a, %b : tensor<?x2xf32>, tensor<2x?xf32>) outs(%d : tensor<?x?xf32>) -> tensor<?x?xf32>
      %flat = tensor.collapse_shape %c [[0, 1]] : tensor<?x?xf32> into tensor<?xf32>
      %squares = arith.mulf %flat, %flat : tensor<?xf32>
      %r = tensor.expand_shape %squares [[0, 1]] output_shape [%m, %n] : tensor<?xf32> into tensor<?x?xf32>
      return %r : tensor<?x?xf32>
    }"""
    a, b, d = (reseed(0).integers(-4, 5, shape) for shape in ((m, 2), (2, n), (m, n)))
    with graph_of(text) as graph:
        (e,) = Machine(graph, [a, b, d], m=m, n=n).run_gemms(match(graph))
    np.testing.assert_array_equal(e, (a @ b + d) ** 2)
