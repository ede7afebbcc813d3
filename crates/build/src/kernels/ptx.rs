//! Proves from PTX that a kernel may start before the kernels ahead of it have finished.

use std::collections::{HashMap, HashSet};

/// How a kernel treats `griddepcontrol.wait`.
#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    Never,
    /// On every path, and its guarded memory is touched only afterwards.
    Always,
    /// It has a wait, which does not protect it. The text says why.
    Unsoundly(String),
}

struct Instruction<'a> {
    predicated: bool,
    opcode: &'a str,
    operands: &'a str,
}

impl<'a> Instruction<'a> {
    /// The operation without its modifiers: `ld` of `ld.global.f32`.
    fn operation(&self) -> &'a str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        names(self.operands)
    }

    /// The registers and symbols between square brackets.
    fn addresses(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.operands
            .split('[')
            .skip(1)
            .filter_map(|address| names(address).next())
    }
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !"_$%-".contains(c))
        .filter(|name| !name.is_empty())
}

#[derive(Default)]
struct Function<'a> {
    is_entry: bool,
    /// Each parameter's symbol and size.
    parameters: Vec<(&'a str, usize)>,
    code: Vec<Instruction<'a>>,
    /// Inline assembly may repeat a label in separate scopes, so a name has a list of places.
    labels: HashMap<&'a str, Vec<usize>>,
}

/// What a function can do without having waited.
#[derive(Default)]
struct Unwaited {
    reached: HashSet<usize>,
    returns: bool,
    exits: bool,
    meets_wait: bool,
}

pub struct Ptx<'a> {
    functions: HashMap<&'a str, Function<'a>>,
}

/// Removes what the parser has no use for: comments, and the directives with no semicolon.
pub fn strip(text: &str) -> String {
    let lines = text
        .lines()
        .map(|line| line.split("//").next().unwrap_or_default().trim());
    let lines =
        lines.filter(|line| !matches!(line.split_whitespace().next(), Some(".loc" | ".file")));
    lines.flat_map(|line| [line, "\n"]).collect()
}

impl<'a> Ptx<'a> {
    /// Parses the output of [`strip`].
    pub fn parse(text: &'a str) -> Self {
        let mut functions = HashMap::new();
        let (mut header_start, mut body_start, mut depth) = (0, 0, 0);
        for (at, mark) in text.match_indices(['{', '}', ';']) {
            match mark {
                "{" if depth == 0 => (body_start, depth) = (at, 1),
                "{" => depth += 1,
                "}" if depth == 1 => {
                    let (header, body) = (&text[header_start..body_start], &text[body_start..at]);
                    functions.extend(parse_function(header, body));
                    (header_start, depth) = (at + 1, 0);
                }
                "}" => depth -= 1,
                _ if depth == 0 => header_start = at + 1,
                _ => {}
            }
        }
        Self { functions }
    }

    pub fn entries(&self) -> impl Iterator<Item = &'a str> {
        self.functions
            .iter()
            .filter(|(_, f)| f.is_entry)
            .map(|(name, _)| *name)
    }

    pub fn parameter_sizes(&self, kernel: &str) -> Option<Vec<usize>> {
        let function = self.functions.get(kernel).filter(|f| f.is_entry)?;
        Some(function.parameters.iter().map(|(_, size)| *size).collect())
    }

    /// `guarded` gives the index and name of each `In` and `Out` parameter.
    pub fn waiting(&self, kernel: &str, guarded: &[(usize, &str)]) -> Waiting {
        let Some(function) = self.functions.get(kernel) else {
            return Waiting::Never;
        };
        let unwaited = self.walk(function, &mut vec![kernel]);
        if !unwaited.meets_wait {
            return Waiting::Never;
        }
        if unwaited.returns || unwaited.exits {
            return Waiting::Unsoundly("it can finish without calling wait()".into());
        }
        for (index, name) in guarded {
            let pointers = function.pointers_from(function.parameters[*index].0);
            for (at, instruction) in function.code.iter().enumerate() {
                if !instruction
                    .addresses()
                    .any(|address| pointers.contains(address))
                {
                    continue;
                }
                if unwaited.reached.contains(&at) {
                    return Waiting::Unsoundly(format!("it touches `{name}` before wait()"));
                }
                if instruction.operation() == "ldu" || instruction.opcode.contains(".nc.") {
                    return Waiting::Unsoundly(format!(
                        "it reads `{name}` through __ldg or __restrict__, \
                         and such a load may be moved above wait()"
                    ));
                }
            }
        }
        Waiting::Always
    }

    /// Follows every path from the function's start as far as its first wait.
    fn walk<'n>(&'n self, function: &Function<'a>, callers: &mut Vec<&'n str>) -> Unwaited {
        let mut unwaited = Unwaited::default();
        let mut pending = vec![0];
        while let Some(at) = pending.pop() {
            let Some(instruction) = function.code.get(at) else {
                unwaited.returns = true;
                continue;
            };
            if !unwaited.reached.insert(at) {
                continue;
            }
            let mut goes_on = false;
            match instruction.operation() {
                _ if instruction.opcode == "griddepcontrol.wait" => unwaited.meets_wait = true,
                "ret" => unwaited.returns = true,
                "exit" => unwaited.exits = true,
                "trap" => {}
                "bra" | "brx" => pending.extend(function.targets(instruction)),
                "call" => {
                    let callee = instruction
                        .names()
                        .find_map(|n| self.functions.get_key_value(n));
                    goes_on = true;
                    if let Some((name, callee)) = callee.filter(|(n, _)| !callers.contains(n)) {
                        callers.push(name);
                        let inner = self.walk(callee, callers);
                        callers.pop();
                        unwaited.exits |= inner.exits;
                        unwaited.meets_wait |= inner.meets_wait;
                        goes_on = inner.returns;
                    }
                }
                // A table of branch targets, which `brx` jumps to by its label.
                _ if instruction.opcode == ".branchtargets" => {
                    pending.extend(function.targets(instruction));
                    goes_on = true;
                }
                _ => goes_on = true,
            }
            if goes_on || instruction.predicated {
                pending.push(at + 1);
            }
        }
        unwaited
    }
}

impl<'a> Function<'a> {
    fn targets(&self, jump: &Instruction<'a>) -> impl Iterator<Item = usize> {
        jump.names()
            .filter_map(|name| self.labels.get(name))
            .flatten()
            .copied()
    }

    /// The registers that may point into the view passed as `parameter`.
    fn pointers_from(&self, parameter: &str) -> HashSet<&'a str> {
        let mut pointers = HashSet::new();
        loop {
            let known = pointers.len();
            for instruction in self.code.iter().filter(|i| i.opcode.ends_with("64")) {
                let operands: Vec<&str> = instruction.names().collect();
                let is_pointer = |at| operands.get(at).is_some_and(|name| pointers.contains(name));
                let derives = match instruction.operation() {
                    // The count is at `[parameter+8]`.
                    "ld" => operands.last() == Some(&parameter),
                    "mov" | "cvta" => is_pointer(1),
                    "sub" => is_pointer(1) && !is_pointer(2),
                    "add" | "selp" | "or" => is_pointer(1) || is_pointer(2),
                    "mad" => is_pointer(3),
                    // Rounding down gives a pointer; taking the low bits gives an offset.
                    "and" => is_pointer(1) && operands[2].starts_with('-'),
                    _ => false,
                };
                if derives {
                    pointers.insert(operands[0]);
                }
            }
            if pointers.len() == known {
                return pointers;
            }
        }
    }
}

fn parse_function<'a>(header: &'a str, body: &'a str) -> Option<(&'a str, Function<'a>)> {
    let mut function = Function::default();
    let signature = match header.split_once(".entry") {
        Some((_, signature)) => {
            function.is_entry = true;
            signature
        }
        None => {
            let signature = header.split_once(".func")?.1.trim_start();
            let after_result = signature
                .strip_prefix('(')
                .and_then(|rest| rest.split_once(')'));
            after_result.map_or(signature, |(_, rest)| rest)
        }
    };
    if let Some((list, _)) = signature
        .split_once('(')
        .and_then(|(_, rest)| rest.split_once(')'))
    {
        function.parameters = list.split(',').filter_map(parse_parameter).collect();
    }
    for mut statement in body.split(';') {
        loop {
            statement =
                statement.trim_start_matches(|c: char| c.is_whitespace() || "{}".contains(c));
            let label = names(statement)
                .next()
                .filter(|label| statement.starts_with(label));
            let labelled =
                label.and_then(|label| statement[label.len()..].trim_start().strip_prefix(':'));
            let (Some(label), Some(rest)) = (label, labelled) else {
                break;
            };
            function
                .labels
                .entry(label)
                .or_default()
                .push(function.code.len());
            statement = rest;
        }
        let predicated = statement.starts_with('@');
        if predicated {
            statement = statement.split_once(char::is_whitespace)?.1.trim_start();
        }
        let (opcode, operands) = statement
            .split_once(char::is_whitespace)
            .unwrap_or((statement, ""));
        function.code.push(Instruction {
            predicated,
            opcode,
            operands,
        });
    }
    Some((names(signature).next()?, function))
}

/// Reads `.param .align 8 .b8 name[16]` or `.param .u32 name`.
fn parse_parameter(declaration: &str) -> Option<(&str, usize)> {
    let bits: usize = declaration.split_whitespace().find_map(|word| {
        word.strip_prefix('.')?
            .strip_prefix(['b', 'u', 's', 'f'])?
            .parse()
            .ok()
    })?;
    let mut declarator = names(declaration.split_whitespace().last()?);
    let name = declarator.next()?;
    let count: usize = declarator
        .next()
        .map_or(Some(1), |count| count.parse().ok())?;
    Some((name, bits / 8 * count))
}
