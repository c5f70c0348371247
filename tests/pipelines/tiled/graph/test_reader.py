"""The graph must say what the IR says, at a size that grows no faster than the IR's."""

import math

import numpy as np
import pytest
from graph_values import Machine, graph_of
from tensor_chains import Chain

from ck_mlir import mlir
from ck_mlir.pipelines.tiled.graph import nodes
from ck_mlir.pipelines.tiled.graph.function import Unsupported
from ck_mlir.pipelines.tiled.graph.loops import counters
from ck_mlir.symbolic import variable
from support import f32, random, reseed


@pytest.mark.draws(4)
def test_random_chains_of_ops(seed):
    for number in range(20):
        chain = Chain(reseed([seed, number]))
        first = chain.repeat(chain.changed, chain.product() if number % 2 else chain.argument(4, 3), 3)
        results = first, chain.repeat(chain.changed, first, 3)
        with graph_of(text := chain.text(*results)) as graph:
            outputs = Machine(graph, [x.data for x in chain.arguments]).run_graph(graph)
        for output, result in zip(outputs, results, strict=True):
            np.testing.assert_array_equal(output, result.data, err_msg=text)


ROWS = '{ck.shape = ["m", "n"], ck.strides = ["n", 1]}'


@pytest.mark.parametrize(("m", "n"), [(3, 5), (1, 2), (0, 4)])
def test_run_time_sizes_in_a_mean_of_reversed_and_joined_rows(m, n):
    text = f"""
    func.func @f(%x: tensor<?x?xf32> {ROWS}, %out: tensor<?xf32> {{ck.shape = ["m"], ck.role = "output"}})
        -> tensor<?xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %m = tensor.dim %x, %c0 : tensor<?x?xf32>
      %n = tensor.dim %x, %c1 : tensor<?x?xf32>
      %reversed = tensor.generate %m, %n {{
      ^bb0(%i: index, %j: index):
        %from = affine.apply affine_map<(i)[m] -> (m - 1 - i)>(%i)[%m]
        %y = tensor.extract %x[%from, %j] : tensor<?x?xf32>
        tensor.yield %y : f32
      }} : tensor<?x?xf32>
      %both = tensor.concat dim(1) %x, %reversed : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
      %zero = arith.constant 0.0 : f32
      %zeros = linalg.fill ins(%zero : f32) outs(%out : tensor<?xf32>) -> tensor<?xf32>
      %sums = linalg.reduce {{ arith.addf }} ins(%both : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]
      %length = tensor.dim %both, %c1 : tensor<?x?xf32>
      %whole = arith.index_cast %length : index to i64
      %real = arith.sitofp %whole : i64 to f32
      %counts = tensor.splat %real[%m] : tensor<?xf32>
      %means = arith.divf %sums, %counts : tensor<?xf32>
      return %means : tensor<?xf32>
    }}"""
    x = random(m, n, dtype=np.float64)
    with graph_of(text) as graph:
        (means,) = Machine(graph, [x], m=m, n=n).run_graph(graph)
    np.testing.assert_allclose(means, np.hstack([x, x[::-1]]).mean(axis=1))


def test_a_window_over_padding_with_an_operand_that_only_gives_its_shape():
    chain = Chain(reseed(0))
    x, start = chain.pad(chain.argument(1, 7, 2), [0, 1, 0], [0, 1, 0], -9), chain.filled((1, 4, 2), -9)
    pooling = f"""%window = tensor.empty() : tensor<3xf32>
      %y = linalg.pooling_nwc_max {{strides = dense<2> : tensor<1xi64>, dilations = dense<1> : tensor<1xi64>}}
          ins({x.name}, %window : {x.type}, tensor<3xf32>) outs({start}) -> {start.type}
      return %y"""
    with graph_of(chain.text(start).replace(f"return {start.name}", pooling)) as graph:
        (y,) = Machine(graph, [chain.arguments[0].data]).run_graph(graph)
    np.testing.assert_array_equal(y, np.max([x.data[:, i : i + 7 : 2] for i in range(3)], axis=0))


def test_a_gather_reads_nothing_outside_its_tensor():
    text = """
    func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = tensor.generate {
      ^bb0(%i: index):
        %one = arith.constant 1 : index
        %before = arith.subi %i, %one : index
        %exists = arith.cmpi sge, %i, %one : index
        %value = tensor.extract %x[%before] : tensor<4xf32>
        %seven = arith.constant 7.0 : f32
        %chosen = arith.select %exists, %value, %seven : f32
        tensor.yield %chosen : f32
      } : tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    x = random(4, dtype=f32)
    with graph_of(text) as graph:
        np.testing.assert_array_equal(Machine(graph, [x]).run_graph(graph)[0], [7, *x[:3]])


def test_a_long_chain_that_uses_each_value_twice_has_one_node_for_each_op():
    chain = Chain(reseed(0))
    x = chain.argument(2, 3)
    x.data[...] = 0
    for _ in range(3000):
        x = chain.combine("addf", x, x)
    with graph_of(chain.text(x)) as graph:
        (store,) = graph.stores
        assert len(graph.nodes) == 3001
        assert nodes.substituted(store.value, counters(store.loops)) is store.value


def test_a_long_chain_of_reductions_shares_what_they_read():
    chain = Chain(reseed(0))
    x, start = chain.argument(2, 3), chain.filled((2,), 0)
    for _ in range(400):
        x = chain.combine("minnumf", x, chain.broadcast(chain.reduce("maximumf", x, [1], start), 1, 3))
    with graph_of(chain.text(x, x)) as graph:
        assert (len(graph.reductions), len(graph.nodes)) == (400, 802)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda chain, x, i: chain.combine("maximumf", x, chain.roll(x, i % 2, 2**i % 1009)), "over 256 places"),
        (lambda chain, x, i: chain.expand(chain.collapse(chain.transpose(x, [1, 0]), 0), 0, 31), "too many reshapes"),
    ],
)
def test_a_graph_that_would_double_with_each_op_is_refused(step, message):
    chain = Chain(reseed(0))
    x = chain.argument(31, 37)
    for i in range(60):
        x = step(chain, x, i)
    with pytest.raises(Unsupported, match=message), graph_of(chain.text(x)):
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = arith.subf %total, %x : f32", "does not combine its running value"),
        ("%y = arith.addf %x, %x : f32", "does not combine its running value"),
        ("%y = arith.addf %total, %total : f32", "depends on a running value"),
        ("%t = arith.mulf %x, %total : f32  %y = arith.addf %total, %t : f32", "depends on a running value"),
        (
            """%n = arith.fptosi %x : f32 to i32  %i = arith.index_cast %n : i32 to index
            %t = tensor.extract %start[%i] : tensor<4xf32>  %y = arith.addf %total, %t : f32""",
            "comes from data",
        ),
        (
            """%n = arith.extf %x : f32 to f128  %t = arith.truncf %n : f128 to f32
            %y = arith.addf %total, %t : f32""",
            "computes in f128",
        ),
        (
            """%n = arith.fptosi %x : f32 to i32  %t = math.fpowi %x, %n : f32, i32
            %y = arith.addf %total, %t : f32""",
            "no code for math.fpowi",
        ),
    ],
    ids=range(7),
)
def test_what_the_graph_cannot_say_is_refused(body, message):
    text = f"""
    func.func @f(%a: tensor<4x4xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {{
      %r = linalg.reduce ins(%a : tensor<4x4xf32>) outs(%start : tensor<4xf32>) dimensions = [1]
          (%x: f32, %total: f32) {{ {body}  linalg.yield %y : f32 }}
      return %r : tensor<4xf32>
    }}"""
    with pytest.raises(Unsupported, match=message), graph_of(text):
        pass


def test_nodes_are_the_same_object_only_if_nothing_tells_them_apart():
    with mlir.context():
        real, whole = mlir.element(mlir.as_dtype("f32")), mlir.integer(32)
        assert nodes.Constant(real, math.nan) is nodes.Constant(real, float("nan"))
        assert nodes.Constant(real, 0) is nodes.Constant(real, 0.0) is not nodes.Constant(real, -0.0)
        short, long = (nodes.Position(whole, variable("_i", high)) for high in (3, 99))
        assert (short.index.high, long.index.high) == (3, 99)
