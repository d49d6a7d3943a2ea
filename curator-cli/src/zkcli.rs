//! Maps the commands of ZooKeeper's own shell, `zkCli.sh`, to ours.

/// Commands that take the same arguments as ours.
const SAME: [(&str, &str); 8] = [
    ("delete", "rm"),
    ("deleteall", "rm -r"),
    ("rmr", "rm -r"),
    ("getAcl", "acl get"),
    ("setAcl", "acl set"),
    ("listquota", "quota get"),
    ("getEphemerals", "ephemerals"),
    ("close", "exit"),
];

/// Options that are spelt differently here, as (command, zkCli's option, our option).
const OPTIONS: [(&str, &str, &str); 5] = [
    ("create", "-e", "--ephemeral"),
    ("create", "-c", "--container"),
    ("set", "-v", "--if-version"),
    ("delete", "-v", "--if-version"),
    ("setAcl", "-v", "--if-version"),
];

/// Commands with no direct equivalent, each with advice on what to do instead.
const OTHERS: [(&str, &str); 12] = [
    ("setquota", "use `quota set`"),
    ("delquota", "use `quota rm`"),
    ("getAllChildrenNumber", "use `du --depth 0`, which counts the node itself too"),
    ("addWatch", "use `watch`, or `watch -r` for a tree"),
    ("printwatches", "use `watch`"),
    ("removewatches", "Ctrl-C ends a `watch`"),
    ("addauth", "start with --user, and CURATOR_PASSWORD or --password-file"),
    ("connect", "start with --connect HOSTS"),
    ("sync", "every command first lets its server catch up"),
    ("history", "in `curatorctl shell`, press Up or Ctrl-R"),
    ("redo", "in `curatorctl shell`, press Up or Ctrl-R"),
    ("version", "use `curatorctl --version`, or `status` for the servers'"),
];

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(theirs, _)| theirs.eq_ignore_ascii_case(name)).map(|(_, ours)| *ours)
}

/// What to do in place of a command of zkCli's.
pub(crate) fn advice(name: &str) -> Option<String> {
    let same = look_up(&SAME, name).map(|ours| format!("use `{ours}`"));
    let advice = same.or(look_up(&OTHERS, name).map(String::from))?;
    Some(format!("{name} is a command of zkCli; {advice}"))
}

/// Rewrites a zkCli command as our equivalent. Any other line is returned unchanged.
pub(crate) fn translate(mut words: Vec<String>) -> Vec<String> {
    let Some((name, rest)) = words.split_first_mut() else { return words };
    // After the path, a word with a dash may be data.
    for word in rest.iter_mut().take_while(|word| word.starts_with('-') && *word != "--") {
        let known = OPTIONS.iter().find(|(command, theirs, _)| command == name && theirs == word);
        known.inspect(|(_, _, ours)| *word = (*ours).into());
    }
    if name == "ls" && rest.first().is_some_and(|word| word == "-R") {
        words.splice(..2, ["tree".into()]);
    } else if let Some(ours) = look_up(&SAME, name) {
        words.splice(..1, ours.split(' ').map(String::from));
    }
    words
}
