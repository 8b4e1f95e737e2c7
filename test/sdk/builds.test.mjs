import assert from 'node:assert/strict'
import fs from 'node:fs'
import os from 'node:os'
import path from 'node:path'
import { after, test } from 'node:test'
import { Sandbox, Template } from 'e2b'

const context = fs.mkdtempSync(path.join(os.tmpdir(), 'context-'))
after(() => fs.rmSync(context, { recursive: true }))
fs.mkdirSync(path.join(context, 'src/deep'), { recursive: true })
fs.writeFileSync(path.join(context, 'src/a.txt'), 'a')
fs.writeFileSync(path.join(context, 'src/deep/é b.txt'), 'b')
fs.symlinkSync('a.txt', path.join(context, 'src/link'))

const small = () => Template({ fileContextPath: context }).fromImage('small:1')

async function build(template, name, options = {}) {
  const lines = []
  const info = await Template.build(template, name, { ...options, onBuildLogs: (entry) => lines.push(entry.message) })
  return { ...info, log: lines.join('\n') }
}

async function output(template, command, options = {}, commandOptions = {}) {
  const sandbox = await Sandbox.create(template, options)
  try {
    return (await sandbox.commands.run(command, commandOptions)).stdout.trim()
  } finally {
    await sandbox.kill()
  }
}

test('every type of step shapes the template', async () => {
  const template = small()
    .copy('src', 'tree')
    .copy('src/*.txt', '/opt/texts/', { user: 'root', mode: 0o600 })
    .setEnvs({ WHERE: '$HOME/x:$FROM_IMAGE:$(id)' })
    .runCmd('id -un >/opt/by', { user: 'root' })
    .setUser('builder')
    .setWorkdir('/srv/app')
    .copy('src/a.txt', 'renamed')
    .runCmd('echo "hello from $(id -un)"; sleep 1000 &')
  const { log } = await build(template, 'Steps', { cpuCount: 1, memoryMB: 256 })
  assert.match(log, /^hello from builder$/m)
  assert.equal(
    await output('steps', `id -un; pwd; echo "$WHERE"; cat /opt/by renamed /home/user/tree/link /home/user/tree/deep/*; echo; stat -c '%U %a' /opt/texts/a.txt; stat -c %U . /home/user/tree/a.txt`),
    'builder\n/srv/app\n/home/user/x:yes:$(id)\nroot\naab\nroot 600\nbuilder\nuser',
  )
})

test("the command's variables lie over the sandbox's, and those over the template's", async () => {
  await build(small().setEnvs({ A: 'img', B: 'img', C: 'img' }), 'layered')
  assert.equal(
    await output('layered', 'echo $A $B $C $PATH', { envs: { B: 'box', C: 'box' } }, { envs: { C: 'cmd' } }),
    'img box cmd /image/bin:/bin',
  )
})

test('steps come from the cache until one changes, and the files are as if all had run', async () => {
  const first = () =>
    small()
      .setUser('root')
      .runCmd('od -An -N8 -tx8 /dev/urandom >/stamp; mkdir -p /a/b /c; echo 1 >/a/b/f; echo 2 >/c/f; ln /c/f /c/twin; chmod 4755 /c/f')
      .runCmd('rm -r /old/gone /old/file; mv /old/moved /moved; mv /a /swap; mkdir -p /a/b; echo 3 >/a/b/g; echo 4 >/old/gone')
  const look = 'cat /stamp /swap/b/f /old/gone /moved/in/f; ls /a/b /old; stat -c "%a %h" /c/twin'
  await build(first(), 'cached')
  const before = await output('cached', look)
  assert.match(before, /^[0-9a-f ]+\n1\n4\nmoved\/a\/b:\ng\n\n\/old:\ngone\n4755 2$/)

  const again = await build(first(), 'cached')
  assert.equal(again.log.match(/\(cached\)/g).length, 3)
  const { log } = await build(first().runCmd(`(${look}) >/seen`), 'cached')
  assert.equal(log.match(/\(cached\)/g).length, 3)
  assert.equal((await output('cached', `cat /seen; ${look}`)).replace(/^ /gm, ''), `${before}\n${before}`)

  await build(first(), 'cached', { skipCache: true })
  assert.notEqual(await output('cached', look), before)
})

test('a failed step tells its number and output, and the last build stays in use', async () => {
  await build(small().runCmd('echo good >which'), 'kept')
  await assert.rejects(build(small().runCmd('echo bad >which').runCmd('echo out of cheese >&2; exit 3'), 'kept'), /step 2 .*exit status 3\nout of cheese/)
  await assert.rejects(build(small().setStartCmd('echo no port; exit 4', 'false'), 'kept'), /start command failed.*no port/)
  await assert.rejects(build(Template().fromImage('absent:1'), 'kept'), /FROM absent:1 failed/)
  await assert.rejects(build(small().runCmd('id', { user: 'nobody-here' }), 'kept'), /nobody-here/)
  assert.equal(await output('kept', 'cat which'), 'good')
})

test('tags name builds, and a template can be built on', async () => {
  const one = await build(small().setEnvs({ V: '1' }), 'tagged:v1')
  await build(Template().fromTemplate('tagged:v1').setEnvs({ V: '${V}2' }), 'tagged', { tags: ['v2'] })
  await assert.rejects(Sandbox.create('tagged'), /no tag "default"/)
  assert.equal((await Template.assignTags('tagged:v1', ['default', 'Stable'])).buildId, one.buildId)
  await Template.removeTags('tagged', 'v1')
  await assert.rejects(Template.removeTags('tagged', 'default'), /cannot be removed/)
  assert.deepEqual((await Template.getTags(one.templateId)).map((t) => t.tag), ['default', 'stable', 'v2'])
  assert.deepEqual([await output(one.templateId, 'echo $V'), await output('tagged:v2', 'echo $V')], ['1', '12'])
  assert.deepEqual([await Template.exists('tagged'), await Template.exists('base'), await Template.exists('absent')], [true, true, false])
})

test('on the default image, steps and the start command have the gateway, and sandboxes find that command running', async () => {
  const template = Template()
    .fromBaseImage()
    .runCmd(`curl -sf ${process.env.WEB}/step >step`)
    .setStartCmd(`curl -sf ${process.env.WEB}/start >start && exec sleep 1000`, 'pgrep -x sleep')
  await build(template, 'served')
  for (let i = 0; i < 2; i++) {
    assert.equal(await output('served', 'cat step start; pgrep -cx sleep; sudo id -u; python -c "print(6*7)"', { allowInternetAccess: false }), '/step\n/start\n1\n0\n42')
  }
  await build(template, 'served')
})
