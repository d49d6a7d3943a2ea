//! The answers to ZooKeeper's four-letter commands, as far as this crate and health checks use
//! them.

use curator_client::{SessionId, ZPath};

use super::state::State;

const VERSION: &str = "3.9.0-embedded, in memory, for tests";

impl State {
    pub(super) fn answer(&self, word: &str) -> String {
        let links = || self.sessions.iter().filter_map(|(id, it)| Some((*id, it.link.as_ref()?)));
        let ephemerals = || self.sessions.keys().map(|&id| (id, self.tree.ephemerals(id)));
        // The connection that asks counts too.
        let (connections, nodes) = (links().count() + 1, self.tree.len());
        match word {
            "ruok" => "imok".into(),
            "isro" => "rw".into(),
            "srvr" => format!(
                "Zookeeper version: {VERSION}\nReceived: {}\nConnections: {connections}\n\
                 Outstanding: 0\nZxid: {}\nMode: standalone\nNode count: {nodes}\n",
                self.packets_received,
                self.tree.zxid(),
            ),
            "mntr" => format!(
                "zk_version\t{VERSION}\nzk_server_state\tstandalone\nzk_packets_received\t{}\n\
                 zk_num_alive_connections\t{connections}\nzk_global_sessions\t{}\n\
                 zk_znode_count\t{nodes}\nzk_watch_count\t{}\nzk_ephemerals_count\t{}\n",
                self.packets_received,
                self.sessions.len(),
                links().map(|(_, link)| link.peer.watches.count()).sum::<usize>(),
                ephemerals().map(|(_, paths)| paths.count()).sum::<usize>(),
            ),
            "wchc" => {
                links().map(|(id, link)| listing(id, link.peer.watches.data_paths())).collect()
            }
            "dump" => format!(
                "SessionTracker dump:\n{}ephemeral nodes dump:\n{}",
                self.sessions.keys().map(|id| format!("\t{id}\n")).collect::<String>(),
                ephemerals().map(|(id, paths)| listing(id, paths)).collect::<String>(),
            ),
            _ => format!("{word} is not executed because it is not in the whitelist.\n"),
        }
    }
}

/// A session's id and its paths, indented; nothing if it has none.
fn listing<'a>(session: SessionId, paths: impl IntoIterator<Item = &'a ZPath>) -> String {
    let lines: String = paths.into_iter().map(|path| format!("\t{path}\n")).collect();
    if lines.is_empty() { lines } else { format!("{session}\n{lines}") }
}
