import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import oracles
import pytest
from onnx import TensorProto, helper, numpy_helper

from companionforge_rewrite import helpers, kernels, registry
from companionforge_rewrite.errors import (
    ContractError,
    InputError,
    ModelError,
    RuntimeUnavailableError,
)
from companionforge_rewrite.kernels.cpu import conv
from companionforge_rewrite.kernels.forms import KERNELS
from companionforge_rewrite.runtime import create_session, register_kernels

RNG = np.random.default_rng(0)
COORDS = RNG.permutation(np.argwhere(RNG.random((2, 7, 7, 7)) < 0.5))
X = RNG.standard_normal((len(COORDS), 6), np.float32)
WEIGHT = RNG.standard_normal((6, 3, 3, 3, 6), np.float32) / 9
BIAS = RNG.standard_normal(6, np.float32)
FEED = {"x": X, "coords": COORDS}
REPEATED = {"x": X, "coords": COORDS[[0, *range(len(X) - 1)]]}
REPEATED_MESSAGE = r"SparseConv3D node 'layer': row 1 repeats the voxel \[.*\] of row 0"


def convolved(x=X, weight=WEIGHT):
    return oracles.convolve(x, weight, BIAS, oracles.coordinate_neighbours(COORDS, (3, 3, 3)))


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-4)


def conv_node(source="x", target="y", **attributes):
    attributes = {"form": "coordinate", "name": "layer"} | attributes
    return helpers.sparse_conv3d([source, "weight", "bias", "coords"], [target], **attributes)


def model_of(nodes, feed=FEED, constants=None, outputs=("y",)):
    if constants is None:
        constants = {"weight": WEIGHT, "bias": BIAS}
    inputs = [
        helpers.vi(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feed.items()
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    untyped = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helpers.model(helper.make_graph(nodes, "main", inputs, untyped, initializers))


def quiet_options():
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 3
    return options


def our_session(model):
    return create_session(model, quiet_options())


def own_session(model):
    options = quiet_options()
    register_kernels(options)
    return ort.InferenceSession(model.SerializeToString(), options)


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


class TestOpening:
    @pytest.mark.parametrize(
        "convert", [lambda proto: proto, onnx.ModelProto.SerializeToString, ir.from_proto]
    )
    def test_a_model_in_memory(self, convert):
        session = create_session(convert(model_of([conv_node()])))
        assert isinstance(session, ort.InferenceSession)
        assert_close(session.run(None, FEED)[0], convolved())

    @pytest.mark.parametrize("convert", [lambda path: path, str, ir.load])
    def test_a_model_with_external_data(self, convert, tmp_path):
        path = tmp_path / "model.onnx"
        onnx.save(model_of([conv_node()]), path, save_as_external_data=True, location="weights")
        assert_close(create_session(convert(path)).run(None, FEED)[0], convolved())

    def test_options_serve_many_sessions(self):
        options = quiet_options()
        register_kernels(options)
        for _ in range(2):
            session = create_session(model_of([conv_node()]), options, ["CPUExecutionProvider"])
            assert_close(session.run(None, FEED)[0], convolved())

    @pytest.mark.parametrize("opener", [our_session, own_session])
    def test_the_options_of_a_session_serve_another(self, opener):
        model = model_of([conv_node()])
        first = opener(model)
        sessions = [create_session(model, first.get_session_options())]
        first.set_providers(["CPUExecutionProvider"])
        options = first.get_session_options()
        if opener is own_session:
            register_kernels(options)
        sessions += [first, ort.InferenceSession(model.SerializeToString(), options)]
        for session in sessions:
            assert session.get_session_options().intra_op_num_threads == 3
            assert_close(session.run(None, FEED)[0], convolved())

    def test_an_unknown_op_is_named(self, tmp_path):
        model, path = model_of([conv_node()]), tmp_path / "model.onnx"
        model.graph.node[0].op_type = "SparseMagic"
        onnx.save(model, path, save_as_external_data=True, location="weights")
        with pytest.raises(ContractError, match="unknown op 'SparseMagic'"):
            create_session(path)

    def test_a_newer_domain_is_named(self):
        model = model_of([conv_node()])
        model.opset_import[1].version = 99
        with pytest.raises(ContractError, match=r"com\.companionforge version 99"):
            create_session(model)

    @pytest.mark.parametrize(
        ("attributes", "message"),
        [
            ({"dilation": [0, 1, 1]}, "attribute dilation takes integers from 1"),
            ({"dilation": [1.0, 1.0, 1.0]}, "attribute dilation takes"),
            ({"batch_column": "first"}, "attribute batch_column takes"),
            ({"zero_row": "last"}, "the coordinate form has no attribute 'zero_row'"),
            ({"form": "magic"}, "attribute form takes one of"),
        ],
    )
    def test_a_bad_node_is_named(self, attributes, message):
        model = model_of([conv_node(**attributes)])
        with pytest.raises(ContractError, match=f"node 'layer': {message}"):
            our_session(model)
        with pytest.raises(Exception, match=f"node 'layer': {message}"):
            own_session(model)

    @pytest.mark.parametrize(
        ("source", "cause"), [(b"junk", "not an ONNX model"), ("no/model.onnx", "No such file")]
    )
    def test_an_unreadable_model(self, source, cause):
        with pytest.raises(ModelError, match=cause):
            create_session(source)

    @pytest.mark.parametrize("call", [lambda: register_kernels(None), lambda: create_session(b"")])
    def test_without_the_extension(self, call, monkeypatch):
        monkeypatch.setitem(sys.modules, "companionforge_rewrite.runtime._shim", None)
        with pytest.raises(RuntimeUnavailableError, match="install a C compiler"):
            call()

    def test_importing_loads_no_runtime(self):
        run_script(
            "import sys, companionforge_rewrite.runtime\n"
            "assert not {'numba', 'cffi', 'onnxruntime'} & sys.modules.keys()"
        )


class TestRunning:
    @pytest.mark.parametrize("dtype", registry.FLOATS)
    def test_each_dtype(self, dtype):
        attributes = {"window": [4, 4, 0], "shift": [1, 2, 3], "scale": 0.25}
        nodes = [
            helper.make_node("Cast", ["x"], ["q"], to=dtype),
            helpers.sparse_window_attention(
                ["q", "q", "q", "coords"], ["attended"], form="coordinate", **attributes
            ),
            helper.make_node("Cast", ["attended"], ["y"], to=TensorProto.FLOAT),
        ]
        feed = {"x": X.reshape(-1, 2, 3), "coords": COORDS.astype(np.int32)}
        inputs = [feed["x"].astype(dtype.numpy())] * 3 + [feed["coords"]]
        (wanted,) = kernels.run("SparseWindowAttention", "coordinate", *inputs, **attributes)
        (output,) = our_session(model_of(nodes, feed, {})).run(None, feed)
        np.testing.assert_array_equal(output, wanted.astype(np.float32))

    def test_row_counts_change_between_runs(self):
        session = own_session(model_of([conv_node()]))
        for rows in (5, 0, 1, len(X)):
            (wanted,) = kernels.run(
                "SparseConv3D", "coordinate", X[:rows], WEIGHT, BIAS, COORDS[:rows]
            )
            (output,) = session.run(None, {"x": X[:rows], "coords": COORDS[:rows]})
            np.testing.assert_array_equal(output, wanted, strict=True)

    def test_a_constant_weight_is_packed_once(self, monkeypatch):
        packs, pack = [], conv.pack_weights
        monkeypatch.setattr(conv, "pack_weights", lambda *args: packs.append(1) or pack(*args))
        session = our_session(model_of([conv_node()]))
        for _ in range(3):
            session.run(None, FEED)
        assert len(packs) == 1

    @pytest.mark.parametrize("default", [{}, {"weight": WEIGHT}], ids=["input", "overridable"])
    def test_a_weight_that_is_fed_is_read_each_time(self, default):
        feed = FEED | {"weight": WEIGHT.copy()}
        session = our_session(model_of([conv_node()], feed, default | {"bias": BIAS}))
        for _ in range(2):
            feed["weight"] *= -2
            assert_close(session.run(None, feed)[0], convolved(weight=feed["weight"]))

    def test_inside_a_loop_inside_an_if(self):
        def floats(name):
            return helpers.vi(name, TensorProto.FLOAT, [None, 6])

        state = [helpers.scalar("i", TensorProto.INT64), helpers.scalar("go", TensorProto.BOOL)]
        body = helper.make_graph(
            [conv_node("old", "new")], "body", [*state, floats("old")], [state[1], floats("new")]
        )
        loop = helper.make_node("Loop", ["count", "", "x"], ["twice"], body=body)
        branches = {
            "then_branch": helper.make_graph([loop], "then", [], [floats("twice")]),
            "else_branch": helper.make_graph(
                [conv_node("x", "once")], "else", [], [floats("once")]
            ),
        }
        looping = {"count": np.array(2), "looping": np.array(True)}
        node = helper.make_node("If", ["looping"], ["y"], **branches)
        session = our_session(model_of([node], FEED | looping))
        assert_close(session.run(None, FEED | looping)[0], convolved(convolved()))
        assert_close(
            session.run(None, FEED | looping | {"looping": np.array(False)})[0], convolved()
        )
        with pytest.raises(InputError, match=REPEATED_MESSAGE):
            session.run(None, REPEATED | looping)

    def test_concurrent_runs_each_get_their_own_outcome(self):
        session = our_session(model_of([conv_node()]))
        (wanted,) = session.run(None, FEED)

        def run(index):
            if index % 2:
                np.testing.assert_array_equal(session.run(None, FEED)[0], wanted)
                return
            rows = 2 + index % 20
            coords = COORDS[[*range(rows), 0]]
            with pytest.raises(InputError, match=f"row {rows} repeats"):
                session.run(None, {"x": X[: rows + 1], "coords": coords})

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(run, range(300)))

    def test_a_session_takes_its_nodes_with_it(self):
        def live_nodes():
            gc.collect()
            return sum(type(instance) is kernels.Node for instance in gc.get_objects())

        before, model = live_nodes(), model_of([conv_node()])
        for _ in range(50):
            own_session(model).run(None, FEED)
        assert live_nodes() == before

    def test_sessions_may_outlive_the_interpreter(self, tmp_path):
        onnx.save(model_of([conv_node()]), tmp_path / "model.onnx")
        script = (
            "import builtins, sys\n"
            "from companionforge_rewrite.runtime import create_session\n"
            "builtins.late = sys.later = create_session(sys.argv[1])\n"
            "cycle = create_session(sys.argv[1]); cycle.cycle = cycle"
        )
        assert "Exception" not in run_script(script, tmp_path / "model.onnx").stderr

    def test_an_op_with_several_outputs_of_sizes_that_depend_on_the_data(self, monkeypatch):
        def positives(call, x):
            (rows,) = np.nonzero(x > 0)
            call.output(0, rows.shape)[:] = x[rows]
            call.count(1, len(rows))
            if call.attributes:
                call.output(2, rows.shape)[:] = rows + call.attributes["first_row"]

        inputs = (registry.Operand("x", registry.FLOATS, ("rows",), ""),)
        outputs = (
            registry.Operand("values", registry.FLOATS, ("kept",), ""),
            registry.Operand("count", (ir.DataType.INT32,), (), ""),
            registry.Operand("rows", (ir.DataType.INT64,), ("kept",), ""),
        )
        first_row = registry.Attribute("first_row", ir.AttributeType.INT, "", default=1)
        forms = (
            registry.Form("short", "", inputs, outputs[:2], ()),
            registry.Form("long", "", inputs, outputs, (first_row,)),
        )
        monkeypatch.setattr(registry, "OPS", (registry.Op("Positives", 1, "", forms),))
        for form in forms:
            monkeypatch.setitem(KERNELS, ("Positives", form.name), positives)

        def open_with(form, names):
            node = helper.make_node("Positives", ["x"], names, domain=registry.DOMAIN, form=form)
            return own_session(model_of([node], feed, {}, filter(None, names)))

        feed = {"x": np.float16([3, -1, 2])}
        values, count, rows = open_with("long", ["a", "b", "c"]).run(None, feed)
        np.testing.assert_array_equal(values, np.float16([3, 2]), strict=True)
        np.testing.assert_array_equal(count, np.array(2, np.int32), strict=True)
        np.testing.assert_array_equal(rows, np.int64([1, 3]), strict=True)
        assert open_with("short", ["a", "b"]).run(None, {"x": np.float16([-1])})[1] == 0
        assert open_with("long", ["a", "b", ""]).run(None, feed)[1] == 2
        with pytest.raises(Exception, match="it has 3 outputs, not 2"):
            open_with("short", ["a", "b", "c"])


class TestFailing:
    def test_our_session_raises_the_error_itself_and_goes_on(self):
        session = our_session(model_of([conv_node()]))
        with pytest.raises(InputError, match=f"^{REPEATED_MESSAGE}$"):
            session.run(None, REPEATED)
        with pytest.raises(ContractError, match="node 'layer': coords has 2 rows, but features"):
            session.run(None, FEED | {"coords": COORDS[:2]})
        assert_close(session.run(None, FEED)[0], convolved())

    def test_with_ort_values_too(self):
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in REPEATED.items()}
        session = our_session(model_of([conv_node()]))
        with pytest.raises(InputError, match=REPEATED_MESSAGE):
            session.run_with_ort_values(None, values)
        binding = session.io_binding()
        binding.bind_output("y")
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        with pytest.raises(InputError, match=REPEATED_MESSAGE):
            session.run_with_iobinding(binding)

    def test_a_session_of_ones_own_gets_the_message(self):
        with pytest.raises(Exception, match=f"InputError: {REPEATED_MESSAGE}"):
            own_session(model_of([conv_node()])).run(None, REPEATED)

    def test_onnxruntimes_errors_pass_through(self):
        with pytest.raises(ValueError, match="missing from input feed"):
            our_session(model_of([conv_node()])).run(None, {})

    def test_ctrl_c_interrupts_a_run(self, monkeypatch):
        monkeypatch.setattr(conv, "pack_weights", lambda *_: signal.raise_signal(signal.SIGINT))
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                our_session(model_of([conv_node()])).run(None, FEED)
        finally:
            signal.signal(signal.SIGINT, handler)

    def test_a_traceback_holds_no_view_of_freed_memory(self):
        with pytest.raises(InputError) as caught:
            our_session(model_of([conv_node()])).run(None, REPEATED)
        assert caught.traceback[-1].locals == {}
        assert "features" not in {name for entry in caught.traceback for name in entry.locals}


class TestTriton:
    @pytest.fixture(autouse=True)
    def _installed(self):
        pytest.importorskip("triton")

    def test_a_model_runs_again_after_an_error(self):
        session = create_session(model_of([conv_node()]), quiet_options(), backend="triton")
        with pytest.raises(InputError, match=REPEATED_MESSAGE):
            session.run(None, REPEATED)
        assert_close(session.run(None, FEED)[0], convolved())

    def test_a_weight_that_can_be_fed_is_not_kept(self):
        model = model_of([conv_node()], FEED | {"weight": WEIGHT})
        session = create_session(model, quiet_options(), backend="triton")
        assert_close(session.run(None, FEED)[0], convolved())
        assert_close(session.run(None, FEED | {"weight": -WEIGHT})[0], convolved(weight=-WEIGHT))

    def test_options_serve_one_back_end(self):
        options = quiet_options()
        register_kernels(options)
        with pytest.raises(ValueError, match="another back end"):
            register_kernels(options, "triton")

    def test_an_unknown_or_missing_back_end_is_named(self, monkeypatch):
        with pytest.raises(ValueError, match="one of cpu, triton, not 'cuda'"):
            register_kernels(quiet_options(), "cuda")
        monkeypatch.setitem(sys.modules, "triton", None)
        with pytest.raises(RuntimeUnavailableError, match="`triton` extra"):
            register_kernels(quiet_options(), "triton")
