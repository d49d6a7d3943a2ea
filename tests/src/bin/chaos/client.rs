//! The conductor's handle on one client. It stays the same when the client's process is killed and
//! started again.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::process::{ChildStdin, Command, Stdio};

use curator_test::{Process, Proxy, Server};
use tests::JavaPeer;

use crate::Result;
use crate::faults::Testbed;
use tests::trial::history::{self, Event, Recorder, SESSION_TIMEOUT, Work};
use tests::trial::worker::Order;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Language {
    Rust,
    Java,
}

/// How a client reaches ZooKeeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Voters,
    Observers,
    /// One address, behind which each new connection finds the next server.
    VirtualAddress,
}

enum Life {
    Rust(Process, ChildStdin),
    Java(JavaPeer),
}

pub(crate) struct Client {
    pub(crate) language: Language,
    /// Its own proxy for each address in its connect string.
    pub(crate) links: Vec<Proxy>,
    number: usize,
    lives: u32,
    life: Option<Life>,
}

impl Client {
    pub(crate) fn new(
        testbed: &Testbed<'_>,
        language: Language,
        route: Route,
        number: usize,
    ) -> Self {
        let servers = testbed.zk.servers();
        let links = match route {
            Route::Voters => servers.filter(|it| !it.is_observer()).map(Server::proxy).collect(),
            Route::Observers => servers.filter(|it| it.is_observer()).map(Server::proxy).collect(),
            Route::VirtualAddress => {
                let address = testbed.zk.proxy();
                address.take_turns(servers.map(Server::address));
                vec![address]
            }
        };
        Self { language, links, number, lives: 0, life: None }
    }

    pub(crate) fn name(&self) -> String {
        format!("{:?}-{}.{}", self.language, self.number, self.lives).to_lowercase()
    }

    /// The link and the server on which `session` is connected.
    pub(crate) fn connection<'a>(
        &self,
        testbed: &Testbed<'a>,
        session: i64,
    ) -> Option<(&Proxy, Server<'a>)> {
        let carries =
            |link: &&Proxy| link.open() > 0 && link.session().is_some_and(|it| it.id == session);
        let link = self.links.iter().find(carries)?;
        Some((link, testbed.zk.servers().find(|server| server.address() == link.target())?))
    }

    pub(crate) async fn start(&mut self, testbed: &Testbed<'_>) -> Result<()> {
        self.lives += 1;
        let (name, root) = (self.name(), testbed.bk.root());
        let servers = self.links.iter().map(Proxy::connect_string).collect::<Vec<_>>().join(",");
        self.life = Some(match self.language {
            Language::Rust => {
                let mut command = Command::new(env::current_exe()?);
                let load = format!("{:?}", testbed.load).to_lowercase();
                command.args(["worker", &name, &servers, root, &load]).arg(testbed.folder);
                command.stdin(Stdio::piped()).stdout(Stdio::piped());
                command.stderr(File::create(testbed.folder.join(format!("{name}.log")))?);
                let mut process = Process::spawn(command)?;
                let (orders, _) = process.take_pipes().expect("both pipes were asked for");
                Life::Rust(process, orders)
            }
            Language::Java => {
                let part = Recorder::path(testbed.folder, &name).display().to_string();
                let timeout = SESSION_TIMEOUT.as_millis().to_string();
                let permits = Work::SEMAPHORE.capacity().to_string();
                let arguments = [name.as_str(), &servers, root, &part, &timeout, &permits];
                let mut peer = JavaPeer::start("ChaosPeer", &arguments).await;
                let before = history::now();
                let theirs = peer.call(&["now"]).await.parse()?;
                if !(before..=history::now()).contains(&theirs) {
                    return Err("Java and Rust read different clocks on this system".into());
                }
                Life::Java(peer)
            }
        });
        Ok(())
    }

    pub(crate) fn process(&mut self) -> &mut Process {
        match self.life.as_mut().expect("the client was started") {
            Life::Rust(process, _) => process,
            Life::Java(peer) => peer.process(),
        }
    }

    pub(crate) fn kill(&mut self, testbed: &Testbed<'_>) -> Result<()> {
        let name = self.name();
        if let Some(status) = self.process().status() {
            testbed.history.record(Event::Broke(format!("{name} ended by itself: {status}")));
        }
        self.process().kill();
        testbed.history.record(Event::Killed(name.clone()));
        if let Some(Life::Java(peer)) = self.life.take() {
            fs::write(testbed.folder.join(format!("{name}.log")), peer.log())?;
        }
        Ok(())
    }

    /// The answer, if there is one, goes to the history.
    pub(crate) fn tell(&mut self, order: Order) -> Result<()> {
        if let Some(Life::Rust(_, orders)) = &mut self.life {
            writeln!(orders, "{}", serde_json::to_string(&order)?)?;
        }
        Ok(())
    }
}
