//! A plan as text and as DOT.

use cuda_replay::{Graph, Replayer, Result};

use crate::support::{Gpu, LEN, edges_of, seeded};

#[test]
#[ignore = "needs a GPU"]
fn edges_come_from_overlapping_bytes_and_name_their_buffer() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut carried = (
        seeded(&mut stream, 0)?.named("hidden"),
        stream.zeros(LEN)?.named("gates"),
    );
    let graph = Graph::freeze(&mut stream, &mut carried, |q, (hidden, gates)| {
        gpu.advance(q, &mut *hidden, 0)?;
        gpu.mix(q, &*hidden, gates.slice_mut(..100), 1)?;
        gpu.mix(q, &*hidden, gates.slice_mut(100..), 2)?;
        gpu.stir_plain(q, &*gates, hidden, 3)
    })?;
    assert_eq!(
        edges_of(&graph),
        [(0, 1, true), (0, 2, true), (1, 3, false), (2, 3, false)]
    );

    let explanation = graph.explain();
    assert!(
        explanation
            .edges()
            .iter()
            .filter(|edge| edge.from == 0)
            .all(|edge| edge.reason.contains("hidden"))
    );
    for text in [explanation.to_string(), explanation.dot()] {
        for name in ["mix", "stir_plain", "hidden"] {
            assert!(text.contains(name), "no {name} in {text}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_segment_break_has_its_reason() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    assert!(replayer.explain().segments().is_empty());
    let mut x = seeded(&mut stream, 0)?;
    for _ in 0..3 {
        replayer.run(&mut stream, |q| {
            gpu.advance(q, &mut x, 0)?;
            q.read(&x)?;
            (1..3).try_for_each(|salt| gpu.advance(q, &mut x, salt))?;
            q.eagerly(|q| q.fill(&mut x, 0))?;
            (3..6).try_for_each(|salt| gpu.advance(q, &mut x, salt))
        })?;
        let explanation = replayer.explain();
        let sizes: Vec<_> = explanation
            .segments()
            .iter()
            .map(|segment| segment.operations.len())
            .collect();
        assert_eq!(sizes, [1, 2, 3]);
        for (segment, reason) in explanation.segments().iter().zip(["read", "eager"]) {
            let ended_by = &segment.ended_by;
            assert!(ended_by.contains(reason), "{ended_by}");
            assert!(
                explanation.to_string().contains(ended_by) && explanation.dot().contains(ended_by)
            );
        }
    }
    Ok(())
}

/// DOT with the contents of its quoted strings removed, read as Graphviz reads them.
fn outside_strings(dot: &str) -> String {
    let (mut outside, mut quoted, mut characters) = (String::new(), false, dot.chars());
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => {
                let escaped = characters.next();
                assert!(
                    matches!(escaped, Some('"' | '\\' | 'n' | 'l')),
                    "Graphviz expands \\{escaped:?}"
                );
            }
            _ if quoted => assert!(
                !character.is_control(),
                "{character:?} in a string of {dot}"
            ),
            _ => outside.push(character),
        }
    }
    assert!(!quoted, "a string is left open in {dot}");
    outside
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffers_name_stays_text() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut explain = |name: &str| {
        let mut x = seeded(&mut stream, 0)?.named(name);
        Graph::freeze(&mut stream, &mut x, |q, x| {
            (0..2).try_for_each(|salt| gpu.advance(q, &mut *x, salt))
        })
        .map(|graph| graph.explain())
    };
    let plain = explain("plain")?;
    for name in [
        "a\"]; b -> c [label=\"",
        "ends in \\",
        "\\\"",
        "\\N \\G",
        "two\r\nlines",
        "<b>{x|y}</b> // */",
        "\0\u{1b}[2J",
        "隠れ層",
        "",
    ] {
        let explanation = explain(name)?;
        assert_eq!(
            outside_strings(&explanation.dot()),
            outside_strings(&plain.dot()),
            "{name:?}"
        );
        let text = explanation.to_string();
        assert_eq!(
            text.lines().count(),
            plain.to_string().lines().count(),
            "{name:?}"
        );
        assert!(!text.contains(['\0', '\u{1b}']), "{name:?}");
    }
    assert!(explain("隠れ層")?.dot().contains("隠れ層"));
    Ok(())
}
