-- The steps of a map that write. This follows map_saving.lua. The rule is that of sql/rule.py,
-- which explains it, and the operations' letters are those of protocols.py.
-- A key's field in SEEN is "newest beat seen", where `newest` is the later of the other two, as a
-- stamp; format 1 had only `seen`. Its field in MARKS is "born valued timed".

-- The keys that a step is about, by name, or false for an absent one. Writing a number out costs
-- more than all else that a heartbeat needs, so a key's numbers stay text.
local keys, changed = {}, {}

local OVERTAKEN = '\t0\t0\t'  -- a row with no key, as in protocols.py

local function sparse(command, name, names) return call('EXISTS', name) == 1 and many(command, name, names) or {} end

local function fetch(names)
  local deadlines, heard = many('ZMSCORE', DUE, names), many('HMGET', SEEN, names)
  local owns, removed = sparse('HMGET', OWN, names), sparse('ZMSCORE', REMOVALS, names)
  for i = 1, #names do
    if removed[i] then removals[names[i]] = number(removed[i]) end
    if deadlines[i] then
      local beat, seen = match(heard[i], ' (%d+) (%d+)')
      keys[names[i]] = {deadline = deadlines[i], timeout = owns[i], seen = seen or heard[i], beat = beat or '0'}
    end
  end
end

-- Return a key with the stamps that only a value, a timeout or a removal needs.
local function marks(name, key)
  if not key.born then
    key.born, key.valued, key.timed = match(call('HGET', MARKS, name) or '0 0 0', '(%d+) (%d+) (%d+)')
  end
  return key
end

local function as_heard(beat, seen)
  local seen_us = (seen + meta.skew) * 1000
  return (number(beat) >= seen_us and beat or as_text[seen_us]) .. ' ' .. beat .. ' ' .. seen
end

local function store()
  local deadlines, heard, marked, count = {}, {}, {}, 0
  for _, name in ipairs(changed) do
    local key = keys[name]
    if key then
      count = count + 2
      deadlines[count - 1], deadlines[count] = key.deadline, name
      heard[count - 1], heard[count] = name, as_heard(key.beat, key.seen)
      if key.born then
        marked[#marked + 1] = name
        marked[#marked + 1] = key.born .. ' ' .. key.valued .. ' ' .. key.timed
      end
    end
  end
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, heard)
  many('HSET', MARKS, marked)
  keys, changed = {}, {}
end

local function leave(event, names)
  local values = sparse('HMGET', VALUES, names)
  for i, name in ipairs(names) do
    local key = keys[name]
    log(event, name, key.seen, values[i] or '')
    if event == 'T' and key.timeout then remember(name, key.beat + 1) end
    keys[name] = false
  end
  delete(names)
end

local function time_out(names)
  leave('T', names)
  meta.timeouts = meta.timeouts + #names
end

local function join(name, key, value)
  keys[name], changed[#changed + 1], meta.joins = key, name, meta.joins + 1
  log('J', name, key.seen, value)
end

local function write(operation, name, key, made, detail, timeout)
  local made_us, is_new, value, valued, own, timed, seen_at = number(made), not key
  if is_new then
    local removed_us = math.max(removals[name] or 0, meta.forgotten)
    if made_us < removed_us then return end
    local removed = as_text[removed_us]
    key = {deadline = '0', timeout = false, seen = '0', beat = made, born = made, valued = removed, timed = removed}
  end
  local seen = operation == 'B' and (made_us - made_us % 1000) / 1000 - meta.skew or wall
  local added_us, excused = made_us, idled_since(seen + TRANSIT_MS)
  if detail ~= '' then
    value, valued, own, timed, seen_at = match(detail, '\t([^\t]*)\t(%d+)\t(%d+)\t(%d+)\t(%d+)')
    valued, timed = math.min(valued, made_us), math.min(timed, made_us)
    if value ~= '' then added_us = valued end
    value = value ~= '' and valued >= number(marks(name, key).valued) and value
    own, seen_at = own ~= '0' and timed >= number(marks(name, key).timed) and own, seen_at ~= '0' and number(seen_at)
    seen = math.min(seen, seen_at or seen)
  end
  local span, age, last_seen = number(own or key.timeout or timeout), math.max(since(seen) - excused, 0), number(key.seen)
  local is_latest = seen >= last_seen or last_seen > wall
  if seen_at and (age >= span or not is_latest) or age > span and age > TRANSIT_MS then return end
  if value then
    key.valued = int(valued)
    call('HSET', VALUES, name, value)
    if operation ~= 'T' then key.born = key.valued elseif number(key.beat) <= valued then key.born = key.beat end
  -- A write after the last heartbeat can't be older than the value, so most needn't read the marks.
  elseif operation ~= 'T' and added_us < (last_seen + meta.skew + 1) * 1000
      and added_us <= number(marks(name, key).valued) and added_us > number(key.born) then
    key.born = int(added_us)
  end
  if own then key.timeout, marks(name, key).timed = own, int(timed) call('HSET', OWN, name, own) end
  if is_latest then
    key.seen, key.deadline = as_text[seen], as_text[now - age + span]
  elseif own then
    key.deadline = int(now - since(last_seen) + span)
  end
  if is_new then return join(name, key, value or '') end
  if operation ~= 'T' and made_us > number(key.beat) then key.beat = made end
  changed[#changed + 1] = name
end

local function remove(name, key, made, timeout)
  local made_us = number(made)
  remember(name, made_us)
  if not key then return false end
  local removes = number(marks(name, key).born) <= made_us
  if removes then
    leave('R', {name})
    meta.removals = meta.removals + 1
    if number(key.beat) <= made_us then return true end
    key.born, key.valued = key.beat, made
  end
  key.valued = int(math.max(key.valued, made_us))
  if number(key.timed) <= made_us then
    key.deadline = int(key.deadline + timeout - (key.timeout or timeout))
    key.timeout, key.timed = false, made
  end
  if key.timeout then call('HSET', OWN, name, key.timeout) else call('HDEL', OWN, name) end
  if removes then join(name, key, '') else changed[#changed + 1] = name end
  return removes
end

local function is_overtaken(operation, name, key, made_us, detail)
  if not key then
    return (operation == 'S' or operation == 'I') and made_us < math.max(removals[name] or 0, meta.forgotten)
  elseif operation == 'R' then
    return made_us < math.min(marks(name, key).valued, key.born)
  end
  return (operation == 'S' or operation == 'T') and match(detail, '^\t[^\t]') and made_us < number(marks(name, key).valued)
end

local answers, no_room, overtaken = {}, {}, {}

local function take_each(text, timeout, is_full)
  local operations, names, stamps, details, count = {}, {}, {}, {}, 0
  for operation, name, made, detail in string.gmatch(text, '(%u)([^\t]*)\t(%d+)([^\n]*)') do
    count = count + 1
    operations[count], names[count], stamps[count], details[count] = operation, name, made, detail
  end
  fetch(names)
  for i = 1, count do
    local operation, name, made, found = operations[i], names[i], stamps[i], ''
    if number(made) > clock_us then made = as_text[clock_us] end
    if keys[name] and number(keys[name].deadline) < least_live then time_out({name}) end
    local key, value, if_value = keys[name], '', ''
    if operation ~= 'B' then
      local reads_value = operation ~= 'S' and operation ~= 'T'
      if operation == 'T' or operation == 'R' then if_value = match(details[i], '^\t[^\t]*\t%d+\t%d+\t%d+\t%d+\t(.*)') or '' end
      if operation == 'U' then operation = 'T' end
      if key and (reads_value or if_value ~= '') then value = call('HGET', VALUES, name) or '' end
      if key then found = concat({name, key.deadline, key.seen, reads_value and value or ''}, '\t') end
    end
    if operation ~= 'B' and overtaken[name] then
      found = OVERTAKEN
    elseif if_value ~= '' and not (key and if_value == (value ~= '' and value or 'null')) then
      found = ''
    elseif operation ~= 'B' and is_overtaken(operation, name, key, number(made), details[i]) then
      found, overtaken[name] = OVERTAKEN, true
      if operation == 'R' and if_value == '' then remove(name, key, made, timeout) end
    elseif operation == 'R' then
      if not remove(name, key, made, timeout) then found = '' end
    elseif operation == 'F' then
      meta.forgotten = math.max(meta.forgotten, made)
    elseif operation ~= 'G' and operation ~= (key and 'I' or 'T') then
      if is_full and not key then no_room[#no_room + 1] = i - 1
      else write(operation, name, key, made, details[i], timeout) end
    end
    if operation ~= 'B' then answers[#answers + 1] = '\n' .. found end
  end
  store()
end

-- Take heartbeats that have one stamp, different keys and no detail. For a key that has nothing
-- particular about it, `write` would give the same texts as for any other, so they are made once.
local function take_alike(text, timeout)
  local names = split(text)
  local made_us = math.min(string.sub(table.remove(names, 1), 2), clock_us)
  local made, seen = int(made_us), math.floor(made_us / 1000) - meta.skew
  local age, seen_text = math.max(since(seen) - idled_since(seen + TRANSIT_MS), 0), int(seen)
  local deadline, heard_now = int(now - age + timeout), as_heard(made, seen_text)
  local marks_new, tail = format('%s %d %d', made, meta.forgotten, meta.forgotten), '\t' .. seen_text .. '\t'
  local is_stale = age > timeout or made_us < meta.forgotten
  local heard, owns, removed = many('HMGET', SEEN, names), sparse('HMGET', OWN, names), sparse('ZMSCORE', REMOVALS, names)
  local old = call('ZCOUNT', DUE, '-inf', '(' .. int(least_live)) > 0 and many('ZMSCORE', DUE, names) or {}
  local deadlines, hearing, marked, others, count, joined = {}, {}, {}, {}, 0, 0
  for i = 1, #names do
    local name, before = names[i], heard[i]
    if is_stale or owns[i] or before and before > heard_now or not before and removed[i]
        or old[i] and number(old[i]) < least_live then
      others[#others + 1] = 'B' .. name .. '\t' .. made
    else
      count = count + 2
      deadlines[count - 1], deadlines[count], hearing[count - 1], hearing[count] = deadline, name, name, heard_now
      if not before then
        joined = joined + 2
        marked[joined - 1], marked[joined], lines[#lines + 1] = name, marks_new, 'J\t' .. name .. tail
      end
    end
  end
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, hearing)
  many('HSET', MARKS, marked)
  meta.joins = meta.joins + joined / 2
  if #others > 0 then take_each(concat(others, '\n'), timeout) end
end

-- Each part is operations, a line each; or "=" and a stamp, and then the keys of heartbeats.
-- The reply's lines are the clock and the map's time; the places of the keys that found no room;
-- and then the answers. A batch that is too late gets only the first.
function steps.apply(sent_us, timeout, serial, room, ...)
  -- A repeat gets the first reply again, and a batch that its successor has overtaken does nothing.
  local times, known = format('%d %d', clock_us, now), call('GET', WRITER) or '0 '
  local last_serial = match(known, '%d+')
  if last_serial == serial then return string.sub(known, #serial + 2) end
  if number(last_serial) > number(serial) or clock_us - sent_us > LATE_MS * 1000 then return times end
  for _, part in ipairs({...}) do
    local take = string.sub(part, 1, 1) == '=' and take_alike or take_each
    take(part, number(timeout), room == 'full')
  end
  save()
  local reply = times .. '\n' .. concat(no_room, ' ') .. concat(answers)
  call('SET', WRITER, serial .. ' ' .. reply, 'EX', 120)
  return reply
end

function steps.probe() return '' end

function steps.sweep(claims)
  local due, bytes = {}, call('EXISTS', VALUES) == 1 and BATCH_BYTES
  local first, clock = call('ZRANGE', DUE, 0, 0, 'WITHSCORES'), math.floor(clock_us / 1000)
  local claim = claims == '1' and meta.kind ~= 'map' and first[1] and first[2] .. ' ' .. first[1]
  if claim then load({'claimed', 'claimed_until'}) end
  local claim_left = claim and claim == meta.claimed and meta.claimed_until > clock and meta.claimed_until - clock
  for i, name in ipairs(call('ZRANGEBYSCORE', DUE, '-inf', '(' .. int(least_live), 'LIMIT', 0, claim_left and 0 or BATCH)) do
    due[i], bytes = name, bytes and bytes - call('HSTRLEN', VALUES, name)
    if bytes and bytes <= 0 then break end
  end
  if meta.kind == 'map' and #due > 0 then fetch(due) time_out(due) end
  if claim and #due > 0 then meta.claimed, meta.claimed_until = claim, clock + CLAIM_MS + #due end
  local earliest = call('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
  local wait = claim_left or earliest and earliest + 1 - least_live
  -- Most polls change nothing, and so needn't reach the replicas or the append-only file.
  local least_left = meta.idle > 0 and meta.idle / 2 or advance - math.min(math.floor(advance / 2), 200)
  local running_out = forgives and advance > lead / 2 and stops_at - wall <= least_left
  if #due > 0 or not is_current or back > 0 or running_out or must_forget() then
    save(#due == 0 and (not wait or wait >= IDLE_AFTER_MS))
  end
  return {concat(due, '\n'), meta.last, wait and int(wait) or '', clock_us, is_pausing, resumed.stalls or meta.stalls or 0}
end

return finish()
