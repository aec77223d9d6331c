//! The table of ops in `docs/onnx.md` is the importer's own.

use std::fmt::Write;

use tensmith_onnx::{OLDEST_OPSET, supported_ops};

const HEADER: &str = "| Domain | Ops |\n| --- | --- |\n";

fn table() -> String {
    let mut table = HEADER.to_owned();
    let ops = supported_ops();
    let initial = |op: &tensmith_onnx::SupportedOp| op.name.get(..1).filter(|_| op.domain.is_empty());
    for row in ops.chunk_by(|a, b| a.domain == b.domain && initial(a) == initial(b)) {
        let names = row.iter().map(|op| match op.since > OLDEST_OPSET {
            true => format!("{} ({})", op.name, op.since),
            false => op.name.to_owned(),
        });
        let domain = if row[0].domain.is_empty() { "ai.onnx" } else { row[0].domain };
        writeln!(table, "| `{domain}` | {} |", names.collect::<Vec<_>>().join(", ")).unwrap();
    }
    table
}

#[test]
fn the_manual_lists_every_op() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/onnx.md");
    let page = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let fresh = format!("{}{}", page.split_once(HEADER).unwrap().0, table());
    if std::env::var_os("TENSMITH_UPDATE_DOCS").is_some() {
        std::fs::write(path, fresh).unwrap();
    } else {
        assert!(page == fresh, "docs/onnx.md is stale: run this test with TENSMITH_UPDATE_DOCS=1");
    }
}
