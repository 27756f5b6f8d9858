"""Start-up cost: which inference modules import PyTorch."""

import subprocess
import sys


def test_stored_posteriors_and_onnx_export_do_not_import_torch():
    modules = ", ".join(f"sslkd.inference.{name}" for name in ("sources", "evaluate", "kaldi_decoding", "onnx_export"))
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
