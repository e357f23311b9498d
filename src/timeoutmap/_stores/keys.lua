-- A map's atomic steps on Redis: see `Keys` in protocols.py. sqlite_keys.py holds the same steps.
-- Lists come and go as lines of tab-separated fields: a client packs one argument far faster than
-- a thousand. `..` keeps only 14 digits of a number, so every number is written with `int`.

local META, DUE, SEEN, OWN, VALUES, LOG, REPLY = unpack(KEYS)
local step, kind, pauses, max_advance_ms = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local call, concat = redis.call, table.concat
local function int(number) return string.format('%d', number) end

local clock = call('TIME')
local wall = clock[1] * 1000 + math.floor(clock[2] / 1000)

local COUNTS = {'lost', 'total', 'trimmed', 'bytes', 'peak', 'joins', 'timeouts', 'removals', 'stalls'}
local function shape()
  return concat({call('ZCARD', DUE), call('HLEN', SEEN), call('HLEN', OWN), call('HLEN', VALUES)}, ' ')
end

local meta, fields = {}, call('HGETALL', META)
for i = 1, #fields, 2 do meta[fields[i]] = tonumber(fields[i + 1]) or fields[i + 1] end
if meta.format and meta.format ~= FORMAT then return {'format', meta.format} end
if meta.format and kind ~= '' and (meta.kind ~= kind or meta.pauses ~= pauses) then
  return {'terms', meta.kind, meta.pauses}
end

-- An eviction policy deletes any one of our structures without a word. The rest are then worthless.
local exists = meta.format ~= nil and meta.shape == shape()
if not exists then
  if max_advance_ms then call('UNLINK', DUE, SEEN, OWN, VALUES, LOG) end
  meta = {format = FORMAT, kind = kind, pauses = pauses, wall = wall, horizon = wall}
  meta.last = wall * 1000 + clock[2] % 1000
  meta.born = meta.last
  for _, name in ipairs(COUNTS) do meta[name] = 0 end
end

local back = meta.wall - wall
if back > 0 then meta.lost, meta.horizon = meta.lost - back, meta.horizon - back end
local forgives = meta.pauses == 'forgive'
local now = (forgives and math.min(wall, meta.horizon) or wall) - meta.lost
local lines = {}

local function split(text)
  local parts = {}
  for part in string.gmatch(text, '[^\n]+') do parts[#parts + 1] = part end
  return parts
end

-- Call a command on many arguments. `unpack` fails at 8,000, and a batch is far below that.
local function many(command, name, args)
  return #args > 0 and call(command, name, unpack(args)) or {}
end

local function sparse(name, keys)
  return call('EXISTS', name) == 1 and many('HMGET', name, keys) or {}
end

local function rows(keys)
  local found = {}
  if not exists then return found end
  local deadlines, seen = many('ZMSCORE', DUE, keys), many('HMGET', SEEN, keys)
  local values = sparse(VALUES, keys)
  for i, key in ipairs(keys) do
    if deadlines[i] then found[#found + 1] = {key, deadlines[i], seen[i], values[i] or ''} end
  end
  return found
end

local function as_text(found)
  local texts = {}
  for i, row in ipairs(found) do texts[i] = concat(row, '\t') end
  return concat(texts, '\n')
end

local function delete(keys)
  many('ZREM', DUE, keys)
  for _, name in ipairs({SEEN, OWN, VALUES}) do many('HDEL', name, keys) end
end

-- Remove keys, and return the rows of those that were not overdue.
local function leave(keys)
  local removed = {}
  for _, row in ipairs(rows(keys)) do
    local late = tonumber(row[2]) < now
    lines[#lines + 1] = concat({late and 'T' or 'R', row[1], row[3], row[4]}, '\t')
    if late then meta.timeouts = meta.timeouts + 1 else removed[#removed + 1] = row end
  end
  meta.removals = meta.removals + #removed
  delete(keys)
  return removed
end

local function append()
  local previous = meta.last
  meta.last, meta.total = math.max(previous, wall * 1000) + #lines, meta.total + #lines
  local text = concat(lines, '\n')
  meta.bytes = meta.bytes + #text
  call('XADD', LOG, int(meta.last) .. '-0', 'previous', int(previous), 'total', int(meta.total), 'text', text)
  while true do
    local long = meta.total - meta.trimmed > math.max(LOG_EVENTS, 4 * meta.peak) + 2 * BATCH
    local before = long and '+' or meta.bytes > LOG_BYTES and int((wall - LOG_GRACE_MS) * 1000)
    local oldest = before and call('XRANGE', LOG, '-', before, 'COUNT', 1)[1]
    if not oldest then break end
    meta.trimmed, meta.bytes = tonumber(oldest[2][4]), meta.bytes - #oldest[2][6]
    call('XDEL', LOG, oldest[1])
  end
end

local function save()
  local size = call('ZCARD', DUE)
  if forgives and wall > meta.horizon and size > 0 then meta.stalls = meta.stalls + 1 end
  meta.wall, meta.lost, meta.horizon = wall, wall - now, math.max(meta.horizon, wall + max_advance_ms)
  meta.peak, meta.shape = math.max(meta.peak, size), shape()
  if #lines > 0 then append() end
  local args = {}
  for name, value in pairs(meta) do
    args[#args + 1] = name
    args[#args + 1] = type(value) == 'number' and int(value) or value
  end
  many('HSET', META, args)
end

local function entries(command, from, to, count, bytes)
  local found = {}
  while exists and #found < count and bytes > 0 do
    local entry = call(command, LOG, from, to, 'COUNT', 1)[1]
    if not entry then break end
    local text = entry[2][6] or ''
    found[#found + 1] = {entry[2][2] or 0, string.match(entry[1], '%d+'), entry[2][4] or 0, text}
    from, bytes = '(' .. entry[1], bytes - #text
  end
  return found
end

local steps = {}

function steps.summary()
  return exists and {meta.kind, meta.pauses, wall, now, meta.last, meta.total,
    call('ZCOUNT', DUE, int(now), '+inf'), meta.joins, meta.timeouts, meta.removals, meta.stalls} or {}
end

function steps.get(keys) return {now, wall, as_text(rows(split(keys)))} end

function steps.scan(position, limit)
  local page, keys = call('HSCAN', SEEN, position, 'COUNT', limit), {}
  for i = 1, #page[2], 2 do keys[#keys + 1] = page[2][i] end
  return {now, as_text(rows(keys)), page[1]}
end

function steps.log(after)
  return {meta.last, entries('XRANGE', '(' .. after .. '-0', '+', BATCH, BATCH_BYTES / 8)}
end

function steps.tail(count) return entries('XREVRANGE', '+', '-', tonumber(count), BATCH) end

function steps.write(key_text, detail_text, mode, timeout)
  local keys, details = split(key_text), {}
  for key, value, own, seen in string.gmatch(detail_text, '([^\t\n]+)\t([^\t]*)\t(%d+)\t(%d+)') do
    details[key] = {value ~= '' and value, own ~= '0' and own, seen ~= '0' and tonumber(seen)}
  end
  local present, overdue = many('ZMSCORE', DUE, keys), {}
  for i, key in ipairs(keys) do
    if present[i] and tonumber(present[i]) < now then overdue[#overdue + 1], present[i] = key, false end
  end
  if #overdue > 0 then leave(overdue) end

  local answers = {}
  if mode ~= 'always' then
    local values = sparse(VALUES, keys)
    for i = 1, #keys do answers[i] = present[i] and '=' .. (values[i] or '') or '-' end
  end

  local owns, plain, deadlines, seens, count = sparse(OWN, keys), {}, {}, {}, 0
  local wall_text, usual = int(wall), int(now + timeout)
  for i, key in ipairs(keys) do
    local value, own, dated = unpack(details[key] or plain)
    local seen_text, deadline = wall_text, usual
    local stale = mode == (present[i] and 'if-absent' or 'if-present')
    if own or owns[i] or dated then
      local seen = math.min(dated or wall, wall)
      deadline = now - (wall - seen) + (own or owns[i] or timeout)
      if dated and (deadline <= now or present[i] and seen < tonumber(call('HGET', SEEN, key))) then
        stale = true
      end
      seen_text, deadline = int(seen), int(deadline)
    end
    if not stale then
      count = count + 2
      deadlines[count - 1], deadlines[count], seens[count - 1], seens[count] = deadline, key, key, seen_text
      if value then call('HSET', VALUES, key, value) end
      if own then call('HSET', OWN, key, own) end
      if not present[i] then
        lines[#lines + 1] = 'J\t' .. key .. '\t' .. seen_text .. '\t' .. (value or '')
        meta.joins = meta.joins + 1
      end
    end
  end
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, seens)
  save()
  return concat(answers, '\n')
end

function steps.take(keys)
  -- A repeat would find the keys gone, so the first answer is kept for a while.
  local reply = call('GET', REPLY)
  if not reply then
    reply = as_text(leave(split(keys)))
    save()
    if reply ~= '' then call('SET', REPLY, reply, 'EX', 120) end
  end
  return reply
end

function steps.sweep()
  local due, bytes = {}, call('EXISTS', VALUES) == 1 and BATCH_BYTES
  for i, key in ipairs(call('ZRANGEBYSCORE', DUE, '-inf', '(' .. int(now), 'LIMIT', 0, BATCH)) do
    due[i], bytes = key, bytes and bytes - call('HSTRLEN', VALUES, key)
    if bytes and bytes <= 0 then break end
  end
  if meta.kind == 'map' and #due > 0 then leave(due) end
  -- Most polls change nothing, and so needn't reach the replicas or the append-only file.
  if #due > 0 or not exists or back > 0 or forgives and meta.horizon - wall <= max_advance_ms / 2 then save() end
  local earliest = call('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
  return {concat(due, '\n'), meta.last, earliest and int(earliest + 1 - now) or ''}
end

function steps.revise(text)
  local answers = {}
  for key, old, new, deadline, logged in string.gmatch(text, '([^\t\n]+)\t([^\t]*)\t([^\t]*)\t(%-?%d+)\t(%d)') do
    local stored = call('HGET', VALUES, key) or ''
    answers[#answers + 1] = (stored == old or stored == new) and 1 or 0
    if stored == old then
      if new == '' then
        delete({key})
      else
        call('ZADD', DUE, deadline, key)
        call('HSET', SEEN, key, int(wall))
        call('HSET', VALUES, key, new)
      end
      if logged == '1' then lines[#lines + 1] = concat({'C', key, int(wall), new}, '\t') end
    end
  end
  save()
  return answers
end

local answer = steps[step](unpack(ARGV, 5))
return {'ok', answer, meta.born}
