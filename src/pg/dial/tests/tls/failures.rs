//! Handshakes that fail: the error names the cause, and plain text is not tried.

use super::*;

/// Runs `openssl` in the home folder, for the keys that rcgen cannot make.
fn openssl(home: &Home, arguments: &str) {
    let mut command = Command::new("openssl");
    let output = command.current_dir(&home.dir).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Serves a certificate for a new key of the kind `key`. Its authority, `root.crt`, has a key of
/// the kind `root_key`. `extensions` is in the syntax of openssl's configuration.
fn serving_signed(home: &Home, root_key: &str, key: &str, extensions: &str) -> TempPostgres {
    let request = "req -new -nodes -subj";
    openssl(home, &format!("{request} /CN=root -newkey {root_key} -keyout root.key -out root.csr"));
    home.write("root.ext", "basicConstraints=CA:TRUE");
    openssl(home, "x509 -req -in root.csr -signkey root.key -extfile root.ext -out root.crt");
    openssl(home, &format!("{request} /CN=db.test -newkey {key} -keyout db.key -out db.csr"));
    home.write("db.ext", extensions);
    let signed = "x509 -req -in db.csr -CA root.crt -CAkey root.key -set_serial 2";
    openssl(home, &format!("{signed} -extfile db.ext -out db.crt"));
    let read = |name| fs::read_to_string(home.dir.path().join(name)).unwrap();
    serving((read("db.crt"), read("db.key"))).start().unwrap()
}

const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "ec -pkeyopt ec_paramgen_curve:P-521";

#[tokio::test]
async fn a_certificate_that_only_libpq_takes_is_refused_with_the_cause() {
    for (root_key, key, extensions, cause) in [
        (P256, P521, "basicConstraints=CA:FALSE", "P-521"),
        (P521, P256, "basicConstraints=CA:FALSE", "P-521"),
        (P256, P256, "basicConstraints=CA:TRUE", "CA:TRUE"),
    ] {
        let home = Home::new();
        let server = serving_signed(&home, root_key, key, extensions);
        for version in ["TLSv1.2", "TLSv1.3"] {
            let extra = format!(
                "sslmode=require sslrootcert=~/root.crt ssl_max_protocol_version={version}"
            );
            assert_says(&home.outcome(&server, &extra).await.unwrap_err(), cause);
        }
    }
}

#[tokio::test]
async fn a_version_1_certificate_that_must_be_verified_is_refused_with_the_cause() {
    let home = Home::new();
    let server = serving(version_1(&home)).start().unwrap();
    let error = home.outcome(&server, "sslmode=verify-ca sslrootcert=~/good.crt").await;
    assert_says(&error.unwrap_err(), "X.509 version 3");
}

#[tokio::test]
async fn a_failed_handshake_is_an_error_under_the_default_sslmode() {
    let home = Home::new();
    let server = serving_signed(&home, P256, P521, "basicConstraints=CA:FALSE");
    let error = home.outcome(&server, "").await.unwrap_err();
    assert_says(&error, "P-521");
    assert_says(&error, "sslmode=disable");

    let server = home.server().start().unwrap();
    assert_says(
        &home.outcome(&server, "sslrootcert=~/bad.crt").await.unwrap_err(),
        "UnknownIssuer",
    );
}

#[tokio::test]
async fn a_password_that_is_refused_over_tls_is_not_sent_again_in_plain_text() {
    let home = Home::new();
    let rules = "local all all trust\nhost all all 127.0.0.1/32 password\n";
    let server = home.server().file("pg_hba.conf", rules).start().unwrap();
    let error = home.outcome(&server, "user=app password=wrong").await.unwrap_err();
    assert_says(&error, "password authentication failed");
    assert_eq!(server.log().unwrap().matches("password authentication failed").count(), 1);
}

#[test]
fn a_missing_file_that_would_verify_the_server_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("absent.pem");
    for key in ["sslrootcert", "sslcrl"] {
        let connector = |mode| {
            let string = format!("host=db.test user=u sslmode={mode} {key}={}", absent.display());
            Connector::with_env(&string, &Env::new())
        };
        for mode in ["allow", "prefer", "require"] {
            assert_says(&connector(mode).expect_err(key).to_string(), "absent.pem");
        }
        for mode in ["disable", "no-verify"] {
            connector(mode).unwrap();
        }
    }
}

#[tokio::test]
async fn a_jdbc_url_with_ssl_true_refuses_a_stranger_and_says_what_to_set() {
    let home = Home::new();
    let server = home.server().start().unwrap();
    let outcome = async |host: &str, root: &str| {
        let (port, root) = (server.port(), home.dir.path().join(root));
        let url = format!(
            "jdbc:postgresql://{host}:{port}/postgres?user=postgres&hostaddr=127.0.0.1\
             &connect_timeout=60&ssl=true&sslrootcert={}",
            root.display()
        );
        ask(&connector(&url), ENCRYPTED).await
    };
    assert_eq!(outcome("db.test", "good.crt").await.unwrap(), "t");
    assert_says(&outcome("other.test", "good.crt").await.unwrap_err(), "not valid for name");
    assert_says(&outcome("db.test", "bad.crt").await.unwrap_err(), "`sslrootcert`");
}
