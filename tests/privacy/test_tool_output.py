"""Credentials and personal data in what an agent's tools read and run: commands, files, pages and tables."""

import json

import pytest

from tests.privacy.masks import kinds, masked, sealed

PASSWORD = "Vx7qTz93kLm"
GENERATED = "7Yq2LmX9vB4nR8cW1zKd5Fh3f9a1c07be52d8"

PLACES_OF_A_PASSWORD = [
    "curl -s -u admin:{} https://api.test/v1",
    "curl -X POST \\\n  --user 'admin:{}' https://api.test/v1",
    "mysql -h db -u root -p{} shop",
    "mysqldump -u root -p'{}' shop > shop.sql",
    "sshpass -p {} ssh deploy@box",
    "docker login -u ci -p {} registry.test",
    "redis-cli -h cache -a {} ping",
    "deploy --password {} --verbose",
    "requirepass {}",
    "CREATE USER app IDENTIFIED BY '{}';",
    "ALTER ROLE app WITH PASSWORD '{}';",
    "INSERT INTO accounts (id, password) VALUES (1, 'first-1'), (2, '{}');",
    'requests.get(url, auth=("admin", "{}"))',
    "HTTPBasicAuth(user, '{}')",
    'user.set_password("{}")',
    'password: str = "{}"',
    "[('password', '{}')]",
    '["deploy", "--password", "{}"]',
    "jdbc:oracle:thin:scott/{}@db:1521:shop",
    "root:{}@tcp(db:3306)/shop",
    "Server=db;Uid=sa;Pwd={{{}}};",
    "Server=db;Uid=sa;Pwd={{a;{}}}",
    "DB_PASSWORD=${}",
    'variable "db_password" {{\n  type    = string\n  default = "{}"\n}}',
    "machine api.test login ci password {}",
    "env:\n  - name: DB_PASSWORD\n    value: {}\n",
    "password: |\n  {}\nport: 5432",
    "Password:\n{}\n",
    '{{"ParameterKey": "DbPassword", "ParameterValue": "{}"}}',
    "<wsse:Password Type='text'>{}</wsse:Password>",
    "<password><![CDATA[{}]]></password>",
    '<add key="SmtpPassword" value="{}" />',
    '<input type="password" name="pw" value="{}">',
    "<dl><dt>Password</dt><dd>{}</dd></dl>",
    "<p><b>Password:</b> {}</p>",
    "the password for the staging box is {}",
    "Mein Passwort: {}",
    "Mein Passwort ist {}",
    "mon mot de passe est {}",
    "Мой пароль {}",
    "我的密码：{}，谢谢",
    "我的密码是{}，谢谢",
    "パスワードは{}です",
    "비밀번호는 {} 입니다",
    "password: 'ab1''{}'",
    "UPDATE accounts SET password = 'it''4{}' WHERE id = 7",
]
PLACES_OF_A_KEY = [
    "STRIPE_KEY={}",
    "export AZURE_DEVOPS_PAT='{}'",
    "X-Functions-Key: {}",
    "vault login --token {}",
    "https://shop.test/reset-password/{}",
    'Authorization: Digest username="ci", response="{}"',
    "Set-Cookie: JSESSIONID={}; Path=/",
    "$2b$12${}",
    "root:$6$Qm3xT9pL${}:19000:0:99999:7:::",
    "dckr_pat_{}",
    "r8_{}",
]


@pytest.mark.parametrize(
    ("place", "secret"),
    [(place, PASSWORD) for place in PLACES_OF_A_PASSWORD] + [(place, GENERATED) for place in PLACES_OF_A_KEY],
)
def test_a_credential_is_neither_shown_nor_sealed(place, secret):
    text = place.format(secret)
    for value in (text, f"I ran this:\n{text}\nIt worked.", json.dumps({"stdout": text})):
        assert secret not in json.dumps([masked(value), sealed(value)]), value


@pytest.mark.parametrize(
    "text",
    [
        "curl -u admin:$API_PASSWORD https://api.test/v1",
        "mysql -u root -p shop",
        "mysql -u root -p$MYSQL_PWD shop",
        "docker run -p 8080:80 nginx",
        "docker login -u ci --password-stdin registry.test",
        'url = f"Server=db;Uid={user};Pwd={settings.password};"',
        "if fname:\n    flags = FNAME\nelif zip64:\n    return 1\n",
        "USER name     user(name)\nLIST [msg]    list(msg)\nNOOP          noop()\n",
        "size    Int     Point size\nfamily  String  Font family names\nslant   Int     Italic or oblique",
        "password=$DB_PASS2 token=$Token secret=${SECRET}",
        "mkdir -p build/out",
        "Your password is incorrect. The password must have 12 characters.",
        "The password was reset on 2026-09-21.",
        "Use the token count to estimate the cost.",
        "The secret is out.",
        "请输入密码：密码必须至少包含八个字符",
        "忘记密码了，订单号是AB12345X9",
        "Mein Passwort ist leider schon abgelaufen",
        "The password is case sensitive. My password was changed last week.",
        "Args:\n    password: The one to log in with.\n    pwd: used for decrypting files\n",
        "Password: must be at least 8 characters",
        "SELECT password FROM accounts WHERE id = 7",
        "INSERT INTO accounts (id, password) VALUES (?, ?)",
        "INSERT INTO orders (id, item) VALUES (7, 'kettle')",
        "fields = ('password', 'created_at')",
        f"Idempotency-Key: {GENERATED}",
        f"CACHE_KEY={GENERATED}",
        '<label for="password">Password</label><input type="password" name="password">',
        '<input type="submit" name="password" value="Change it">',
        '<p class="password">It must have 12 characters.</p>',
        "NAME      READY   STATUS\nweb-7d9   1/1     Running",
        "The total is $5$ and then $6$ more.",
    ],
)
def test_talk_about_credentials_stays_readable(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    "layout",
    [
        "id  last_name  phone      item\n7   {:<9}  {:<9}  kettle",
        "   last_name      phone    item\n0  {:>9}  {:>9}  kettle",
        "<table><tr><th>Last name</th><th>Phone</th><th>Item</th></tr>\n"
        "<tr><td><b>{}</b></td><td>{}</td><td>kettle</td></tr></table>",
        "<tr><th>Last name</th><td>{}</td></tr><tr><th>Phone</th><td>{}</td></tr>",
        "<c:customer><c:lastName>{}</c:lastName><c:phone>{}</c:phone><item>kettle</item></c:customer>",
        "[('last_name', 'phone', 'item'), ('{}', '{}', 'kettle')]",
        "INSERT INTO customers (last_name, phone, item) VALUES ('{}', {}, 'kettle');",
        "COPY public.customers (id, last_name, phone, item) FROM stdin;\n6\t\\N\t\\N\tcup\n"
        "7\t{}\t{}\tkettle\n\\.\n\n8\tnot\ta\trow\n",
        "[SQL: INSERT INTO customers (seen, last_name, phone, item) VALUES (?, ?, ?, ?) RETURNING id]\n"
        "[parameters: [(None, None, None, \"it's\"), (datetime.date(2026, 9, 1), '{}', {}, 'kettle')]]",
        "[SQL: UPDATE c SET last_name=$1::VARCHAR, item=$2::VARCHAR \nWHERE c.phone = $3::VARCHAR]\n"
        "[parameters: ('{}', 'kettle', '{}')]",
        "     1\tlast_name,phone,item\n     2\t{},{},kettle",
        "1:last_name;phone;item\n9:{};{};kettle",
        "Key          Value\n---          -----\nitem         kettle\nlast_name    {}\nphone        {}",
    ],
)
def test_a_column_is_found_in_any_layout(layout):
    text = layout.format("Table", "510070905")
    expected = text.replace("Table", "<name>").replace("510070905", "<phone>")
    assert kinds(text) == expected
    assert json.loads(kinds(json.dumps({"stdout": text}))) == {"stdout": expected}


@pytest.mark.parametrize("key", ["SMTP_PASSWORD=", "export MAIL_PASS=", "passphrase = "])
def test_a_password_of_several_words_is_masked_to_the_end_of_its_line(key):
    assert kinds(f"PORT=25\n{key}qhzt wkpd mrva xcne\nTLS=yes") == f"PORT=25\n{key}<secret>\nTLS=yes"


@pytest.mark.parametrize(
    ("place", "phrase"),
    [
        (place, phrase)
        for place in (
            "PORT=25\nSMTP_PASSWORD={}\nTLS=yes",
            "[db]\npassword = {}  # rotate it\n",
            "db:\n  password: {}\n  port: 5432",
            "**Password:** {}",
            "Server=db;Password={};Uid=sa",
            "login: ci password: {} host: db",
            "Hi, my password is {} and it does not work.",
            "Moje hasło to {}, proszę pomóc.",
        )
        for phrase in ("Blue Heron 42", "qhzt9 wkpd", "maple violin otter", "Tr0ub4dor&3 x9")
    ]
    + [
        ("PASSWORD={}", "purple otter"),
        ("password = {}", "this is not my password"),
        ("password: {}", "open the pod bay doors"),
        (
            "Seed phrase: {}",
            "abandon ability able about above absent absorb abstract absurd abuse access accident",
        ),
    ],
)
def test_no_word_of_an_unquoted_password_is_shown_or_sealed(place, phrase):
    text = place.format(phrase)
    assert kinds(text) == place.format("<secret>")
    assert json.loads(kinds(json.dumps({"stdout": text}))) == {"stdout": place.format("<secret>")}
    assert phrase.split()[-1] not in sealed(text).replace(place.partition("{")[0], "")


@pytest.mark.parametrize(
    "place",
    [
        "PGPASSWORD={} psql shop admin now",
        "DB_PASSWORD={} ./migrate up",
        "DB_PASSWORD={} migrate --all",
        "password: {} for the staging box",
        "password: {} (change it soon)",
        "my password is {} but it fails",
        "my password is {} thanks",
    ],
)
def test_what_follows_a_password_of_one_word_stays_readable(place):
    assert kinds(place.format(PASSWORD)) == place.format("<secret>")


@pytest.mark.parametrize(
    "place", ["password={}\nport=1", "db.password={}", "Uid=sa;Password={};", "password = {}"]
)
def test_a_password_that_is_its_own_key_is_masked(place):
    assert kinds(place.format("password")) == place.format("<secret>")


@pytest.mark.parametrize(
    "layout",
    ["姓名：{}，电话：{}，数量：3", "姓名,电话,数量\n{},{},3\n", '{{"氏名": "{}", "電話番号": "{}"}}'],
)
def test_a_key_in_a_script_without_capitals_is_read(layout):
    assert kinds(layout.format("王小明", "13812345678")) == layout.format("<name>", "<phone>")


def test_both_values_of_a_planned_change_are_masked():
    plan = '  ~ password = "{}" -> "{}"\n  ~ size = "1" -> "2"'
    assert kinds(plan.format(PASSWORD, "second-one")) == plan.format("<secret>", "<secret>")


@pytest.mark.parametrize(
    "kind", ["text", "VARCHAR", "varchar(80)", "character varying(255)", "bytea", "uuid"]
)
@pytest.mark.parametrize(
    "layout",
    [
        "Column | Type | Null\n---+---+---\n id | integer | no\n password | {0} | no\n token | {0} |",
        '{{"email": "{0}", "password": "{0}", "last_name": "{0}"}}',
        "password: {0}\napi_key: {0}",
    ],
)
def test_the_description_of_a_table_stays_readable(layout, kind):
    assert masked(text := layout.format(kind)) == text


def test_a_lone_value_that_is_spelled_like_a_columns_type_is_masked():
    assert kinds({"login": "ci", "password": "binary"}) == {"login": "ci", "password": "<secret>"}


def test_a_surname_that_is_also_a_columns_type_is_masked():
    assert kinds({"last_name": "Date", "first_name": "Char"}) == {
        "last_name": "<name>",
        "first_name": "<name>",
    }


@pytest.mark.parametrize("word", ["Config", "Stderr", "Traceback", "Dockerfile", "Nginx", "Webhook", "Json"])
def test_software_that_says_something_is_not_a_person(word):
    texts = [f"{word} says: the port is closed.", f"show {word.lower()}"]
    assert masked(texts) == texts


@pytest.mark.parametrize(
    "code",
    [
        "token = await fetch_token(user)",
        "const secret = new Secret(raw);",
        "token = function () {}",
        "token = lambda: 1",
        "let password = req.body.password;",
        "token = response.access_token\n",
        "client = Client(api_key=api_key, token=token)",
        "self.password = password",
    ],
)
def test_code_that_works_out_a_credential_stays_as_it_is(code):
    assert masked(code) == sealed(code) == code


@pytest.mark.parametrize("value", ["new", "await42", "data.x9Kq", "password1", "new york city rocks"])
def test_a_password_that_starts_like_code_is_masked(value):
    assert kinds(f"password={value}\nport=1") == "password=<secret>\nport=1"
